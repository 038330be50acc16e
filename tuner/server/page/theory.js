// The arithmetic behind the charts. A position is {reached, accepted}, as in /status.

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

export const range = (length) => Array.from({ length }, (_, index) => index);

/** Counts rounds of chains by position. A token after the first rejection is never reached. */
export const positionsOf = (rounds, length) =>
  range(length).map((at) => ({
    reached: rounds.filter((round) => round.proposed > at && round.accepted >= at).length,
    accepted: rounds.filter((round) => round.accepted > at).length,
  }));

/** The probability that a token is accepted once it is reached: the α of the classic analysis. */
export const acceptance = (positions) =>
  sum(positions.map((each) => each.accepted)) / sum(positions.map((each) => each.reached));

/** The share of drafts that had 0, 1, 2… tokens accepted. */
export const lengthShares = (positions) =>
  differences([1, ...positions.map((each) => each.accepted / positions[0].reached)]);

/** The same if each token had the probability `alpha`, and drafts ended as often as these did. */
export function geometricShares(positions, alpha) {
  const atLeast = [1];
  positions.forEach(({ reached }, at) => {
    const before = positions[at - 1]?.accepted;
    atLeast.push(atLeast[at] * (before ? reached / before : 1) * alpha);
  });
  return differences(atLeast);
}

/** (1 − α^(K+1)) / (1 − α), as a sum so that it holds at α = 1. */
const expectedTokens = (alpha, k) => sum(range(k + 1).map((power) => alpha ** power));

/** Takes a pass to cost the same at any width. */
export const classicSpeedup = (alpha, k, costs) =>
  expectedTokens(alpha, k) / (k * costs.draft[0] + 1);

/** Pays what this machine was seen to take for that width. */
export const machineSpeedup = (alpha, k, costs) =>
  expectedTokens(alpha, k) / (k * costs.draft[0] + costs.verify[k]);

const differences = (atLeast) => atLeast.map((share, at) => share - (atLeast[at + 1] ?? 0));
