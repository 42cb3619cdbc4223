// Keeps our part of the home page current. A user whose image has no extension learns of their turn here.
(function () {
  "use strict";

  const WAITING_MS = 3000;
  const RESTING_MS = 15000;
  const part = document.getElementById("gpu-home");
  const title = document.title;
  let timer;

  function show(html) {
    const fresh = document.createElement("div");
    fresh.innerHTML = html;
    window.gpuLocalTimes(fresh);
    if (fresh.innerHTML === part.innerHTML) return;
    const focused = [...part.querySelectorAll("a, button")].indexOf(document.activeElement);
    part.replaceChildren(...fresh.childNodes);
    part.querySelectorAll("a, button")[focused]?.focus();
  }

  // It goes on in a hidden tab, whose title then tells of the turn.
  function plan() {
    document.title = part.querySelector("[data-gpu-turn]") ? `Your GPU is ready - ${title}` : title;
    clearTimeout(timer);
    timer = setTimeout(refresh, part.querySelector("[data-gpu-waits]") ? WAITING_MS : RESTING_MS);
  }

  async function refresh() {
    try {
      const response = await fetch(part.dataset.url, { signal: AbortSignal.timeout(10000) });
      if (response.status === 403) {
        if (part.children.length) show('<p class="alert alert-warning">Reload this page to log in again.</p>');
        document.title = title;
        return;
      }
      if (response.ok) show(await response.text());
    } catch {
      // The hub may be restarting, and keeps the line.
    }
    plan();
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  document.getElementById("gpu-extend").addEventListener("close", refresh);
  // The hub's own buttons stop a server without loading the page again.
  window.jQuery?.(document).ajaxComplete(refresh);
  plan();
})();
