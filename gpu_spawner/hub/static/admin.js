// Keeps the admin's page up to date, and stops a server through the hub's own API.
(() => {
  "use strict";
  const REFRESH_MS = 5000;
  const byId = (id) => document.getElementById(id);
  const root = byId("gpu-admin");
  const dialog = byId("gpu-confirm");
  const headers = { "X-XSRFToken": root.dataset.xsrf };
  let chosen = null;

  function say(id, text, tone) {
    const place = byId(id);
    if (place.textContent === text) return; // a screen reader would say it again
    place.textContent = text;
    place.className = text ? `alert alert-${tone} py-2` : "mb-0";
  }

  function merge(fresh) {
    const focused = document.activeElement;
    for (const part of fresh.querySelectorAll("[data-live]")) {
      const shown = byId(part.id);
      // A name is not taken from someone who is copying it, nor a button from under a click.
      const isSelected = !getSelection().isCollapsed && getSelection().containsNode(shown, true);
      const isInUse = isSelected || shown.matches(":active");
      if (shown.innerHTML !== part.innerHTML && !isInUse) shown.replaceChildren(...part.childNodes);
    }
    if (!focused.isConnected) (byId(focused.id) ?? byId("gpu-servers-heading")).focus({ preventScroll: true });
  }

  async function refresh() {
    let trouble = "The hub is not answering, so this page is out of date.";
    try {
      const response = await fetch(root.dataset.nowUrl, { headers, signal: AbortSignal.timeout(10000) });
      if (response.ok) {
        const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
        if (!dialog.open) merge(fresh); // closing it returns the focus to the button that opened it
        trouble = "";
      } else if (response.status === 403) {
        trouble = "This page is out of date. Reload it to log in again.";
      }
    } catch {
      // `trouble` says so.
    }
    say("gpu-stale", trouble, "warning");
  }

  async function keepRefreshing() {
    if (!document.hidden && byId("gpu-refresh").checked) await refresh();
    setTimeout(keepRefreshing, REFRESH_MS);
  }

  async function stop({ name, stopUrl }) {
    say("gpu-outcome", `Stopping the server of ${name} ...`, "info");
    try {
      const response = await fetch(stopUrl, { method: "DELETE", headers });
      if (!response.ok) {
        const answer = await response.json().catch(() => ({}));
        throw new Error(answer.message ?? `the hub answered ${response.status}.`);
      }
      const state = response.status === 202 ? "is stopping" : "has stopped";
      say("gpu-outcome", `The server of ${name} ${state}.`, "success");
    } catch (error) {
      say("gpu-outcome", `The server of ${name} was not stopped: ${error.message}`, "danger");
    }
    await refresh();
  }

  root.addEventListener("click", ({ target }) => {
    if (!target.dataset.stopUrl) return;
    chosen = { ...target.dataset };
    byId("gpu-confirm-name").textContent = chosen.name;
    dialog.returnValue = "";
    dialog.showModal();
  });
  dialog.addEventListener("close", () => {
    if (dialog.returnValue === "stop") stop(chosen);
  });
  setTimeout(keepRefreshing, REFRESH_MS);
})();
