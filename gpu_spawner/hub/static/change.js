// Words the change page's button by the choice, and follows a restart or a wait until its state changes.
(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);

  document.addEventListener("gpu-choice", ({ detail: { waits, count } }) => {
    // The selector comes before the button in the page, and may speak first.
    const word = () => {
      const button = byId("gpu-change-submit");
      const hasGpu = "hasGpu" in button.dataset;
      button.disabled = !count && !hasGpu;
      if (waits) button.textContent = "Wait in line";
      else button.textContent = hasGpu && byId("gpu-none").checked ? "Restart without a GPU" : "Restart with this GPU";
    };
    if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", word);
    else word();
  });

  document.addEventListener("DOMContentLoaded", () => {
    const { state, statusUrl, xsrf } = byId("gpu-change").dataset;
    const isSwitching = state === "switching";

    function showPlace({ place, estimated_start: start }) {
      const turn = byId("gpu-change-turn");
      byId("gpu-change-place").textContent = place;
      turn.hidden = !start;
      if (!start) return;
      const time = document.createElement("time");
      time.dateTime = new Date(Math.ceil(Date.parse(start) / 60000) * 60000).toISOString();
      time.dataset.gpuTime = "";
      turn.replaceChildren("Your turn comes by about ", time, ".");
    }

    async function look() {
      let news = "The hub is not answering. If it is restarting, this page goes on by itself.";
      try {
        const options = { headers: { "X-XSRFToken": xsrf }, signal: AbortSignal.timeout(10000) };
        const response = await fetch(statusUrl, options);
        const answer = await response.json();
        // Not a reload, which might post the form again.
        if (response.status === 403 || (response.ok && answer.state !== state)) return location.replace(location.href);
        news = answer.message;
        if (answer.place) showPlace(answer);
      } catch {
        // `news` says so.
      }
      if (isSwitching && byId("gpu-change-news").textContent !== news) byId("gpu-change-news").textContent = news;
      setTimeout(look, isSwitching ? 500 : 3000);
    }
    if (state !== "none") setTimeout(look, 500);
  });
})();
