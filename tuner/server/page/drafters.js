// What the page knows of the built-in drafters. Any other is shown by its name alone.

export const DRAFTERS = new Map([
  ["model", "The draft model"],
  ["mtp", "The MTP head"],
  ["eagle3", "The EAGLE-3 head"],
  ["dflash", "The DFlash head"],
  ["learned", "The head that spectune learned"],
  ["lookahead", "N-grams from lookahead decoding"],
  ["suffix", "Copies from the prompt and earlier answers"],
  ["datastore", "Copies from your datastore"],
  ["recycled", "Reuses the target’s top alternatives"],
  ["grammar", "Tokens that a schema forces"],
]);

/** The target's own token has no label, and these two label rows that nobody proposed. */
export const isDrafter = (label) => Boolean(label) && label !== "padding" && label !== "window";

/** The class that colours a drafter. An unknown name might be any class of the page's. */
export const toneOf = (name) => (DRAFTERS.has(name) ? name : "other-drafter");
