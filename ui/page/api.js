// Asks the server. Its paths are relative, so each carries the token of the page's own address.

export function report(error) {
  const failure = document.getElementById("failure");
  failure.hidden = !error;
  failure.textContent = error?.message ?? "";
}

async function request(method, what, query) {
  let response;
  try {
    response = await fetch(`api/${what}?${new URLSearchParams(query)}`, { method });
  } catch {
    throw new Error("tiepoint ui does not answer, so what you see may be out of date.");
  }
  const text = await response.text();
  if (response.ok) return text;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? JSON.parse(text).error : text || response.statusText);
}

export function start(what, query) {
  return request("POST", what, query).catch(report);
}

// Calls `show` with each answer that differs from the last, until `signal` is aborted. `query` is
// read anew each time. `show` may return the milliseconds until the next question, which may be
// Infinity. The result is a function that asks again at once.
export function watch(what, query, signal, show) {
  let timer, last, round = 0, pause;
  async function ask() {
    clearTimeout(timer);
    const own = ++round, began = performance.now();
    const isCurrent = () => own === round && !signal.aborted;
    try {
      const text = await request("GET", what, query);
      if (!isCurrent()) return;
      report(null);
      if (text !== last) pause = show(JSON.parse(text));
      last = text;
    } catch (error) {
      if (!isCurrent()) return;
      report(error);
    }
    // A slow store is asked less often, and none for a page that nobody sees.
    const wait = Math.max(pause ?? 2000, 4 * (performance.now() - began));
    if (wait < Infinity) timer = setTimeout(() => document.hidden || signal.aborted || ask(), wait);
  }
  document.addEventListener("visibilitychange", () => document.hidden || ask(), { signal });
  ask();
  return ask;
}
