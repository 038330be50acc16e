// What outlasts a reload. It is kept in this tab only, and goes when the tab closes.
// A browser that blocks site data throws at the first touch, and so does one whose store is full.

/** Gives null if nothing is kept under that name. */
export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`spectune-${name}`));
  } catch {
    return null;
  }
}

export function keep(name, value) {
  try {
    sessionStorage.setItem(`spectune-${name}`, JSON.stringify(value));
  } catch {
    // The value then lasts until a reload.
  }
}
