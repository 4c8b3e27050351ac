// Asking again and again, one call at a time, while a view is shown and its tab is visible.

// `step` returns the milliseconds until its next turn. The result is a function that brings that turn forward.
export function poll(signal, step) {
  let timer, isRunning = false, isWanted = false, hasRun = false;

  async function turn() {
    clearTimeout(timer);
    isWanted = isRunning;
    if (isRunning || signal.aborted || (document.hidden && hasRun)) return;
    isRunning = hasRun = true;
    let pause = 3000;
    try {
      pause = await step();
    } finally {
      isRunning = false;
      timer = setTimeout(turn, isWanted ? 0 : pause);
    }
  }

  document.addEventListener("visibilitychange", turn, { signal });
  queueMicrotask(turn);
  return turn;
}
