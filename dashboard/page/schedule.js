// When requests are made. Neither helper lets two runs of a task overlap.

/** @type {(ms: number) => Promise<void>} */
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Runs `task` now, and again `ms` after each run has ended.
 * @param {number} ms
 * @param {() => Promise<void>} task
 */
export async function repeat(ms, task) {
  for (;;) {
    await task().catch(reportError);
    await sleep(ms);
  }
}

/**
 * Wraps `task` so that calls during a run become one more run after it. Aborting instead would
 * leave the node working on the query, in one of its few places.
 * @param {(superseded: () => boolean) => Promise<void>} task
 */
export function oneAtATime(task) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      await task(() => wanted).catch(reportError);
    }
    running = false;
  };
}
