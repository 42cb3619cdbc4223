// The home page's Extend button, and its dialog.
(function () {
  "use strict";

  const NO_MORE = "That adds no time. Ask for longer.";
  const dialog = document.getElementById("gpu-extend");
  const form = dialog.querySelector("form");
  const problem = dialog.querySelector("[role=alert]");
  let server;

  // Returns why the server has no more time than before, if that is so.
  async function extend(seconds) {
    try {
      const response = await fetch(server.gpuExtend, {
        method: "POST",
        headers: { "X-XSRFToken": window.jhdata.xsrf_token, "Content-Type": "application/json" },
        body: JSON.stringify(seconds ? { gpu_duration: `${seconds}s` } : {}),
        signal: AbortSignal.timeout(10000),
      });
      if (response.status === 403) return "Reload this page to log in again.";
      const answer = await response.json();
      if (!response.ok) return answer.message;
      return answer.ends_at === server.endsAt ? NO_MORE : "";
    } catch {
      return "The hub did not answer. Try again in a moment.";
    }
  }

  document.getElementById("gpu-home").addEventListener("click", ({ target }) => {
    if (!target.dataset.gpuExtend) return;
    server = target.dataset;
    form.reset();
    problem.hidden = true;
    dialog.showModal();
  });
  form.elements.cancel.addEventListener("click", () => dialog.close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { hours, minutes } = form.elements;
    const seconds = Math.round(3600 * hours.value + 60 * minutes.value);
    const isZero = !seconds && (hours.value || minutes.value);
    problem.textContent = isZero ? NO_MORE : await extend(seconds);
    problem.hidden = !problem.textContent;
    if (problem.hidden) dialog.close();
  });
})();
