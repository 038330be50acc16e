// Prompts that speculation treats very differently: copying, code, arithmetic and free prose.

export const EXAMPLES = {
  Edit: `Add type hints to this function, and raise ValueError if window < 1. Reply with the code only.
def moving_average(values, window):
    totals = [sum(values[i : i + window]) for i in range(len(values) - window + 1)]
    return [total / window for total in totals]`,
  Code: "Write a Python function that merges two sorted lists into one sorted list.",
  Maths:
    "A tank holds 240 litres. One pipe fills 12 litres a minute while another drains 4. " +
    "How long does the empty tank take to fill? Show your steps.",
  Story: "Begin a short story about a lighthouse keeper who finds a letter in the fog.",
};
