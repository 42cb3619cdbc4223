// Keeps the admin's page up to date, and carries out what its buttons and its form of bookings ask for.
(() => {
  "use strict";
  const REFRESH_MS = 5000;
  const byId = (id) => document.getElementById(id);
  const root = byId("gpu-admin");
  const headers = { "X-XSRFToken": root.dataset.xsrf, "Content-Type": "application/json" };
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone ?? "UTC";
  const nowUrl = new URL(root.dataset.nowUrl, location.href);
  nowUrl.searchParams.set("tz", zone);
  let refreshes = 0;

  function say(id, text, tone) {
    const place = byId(id);
    if (place.textContent === text) return; // a screen reader would say it again
    place.textContent = text;
    place.className = text ? `alert alert-${tone} py-2` : "mb-0";
  }

  // Changes only the nodes that differ, so that a selection, the focus and a button under a click all stay.
  function update(shown, fresh) {
    if (shown.isEqualNode(fresh)) return;
    if (shown.nodeType !== Node.ELEMENT_NODE) {
      shown.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
    for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);

    // A row and its button have their pod's uid in their id, so they are never reused for another server.
    const kind = (node) => node.id || node.nodeName;
    const unused = [...shown.childNodes];
    const children = [...fresh.childNodes].map((child) => {
      const index = unused.findIndex((node) => kind(node) === kind(child));
      if (index < 0) return child;
      const [kept] = unused.splice(index, 1);
      update(kept, child);
      return kept;
    });
    for (const node of unused) node.remove();
    // Moving a node drops a selection in it, so the white space between elements is moved instead.
    const isBlank = (node) => node.nodeType === Node.TEXT_NODE && !node.data.trim();
    let next = shown.firstChild;
    for (const child of children) {
      while (next && next !== child && isBlank(next)) {
        next = next.nextSibling;
        (next?.previousSibling ?? shown.lastChild).remove();
      }
      if (child === next) next = next.nextSibling;
      else shown.insertBefore(child, next);
    }
  }

  function merge(fresh) {
    const focused = document.activeElement;
    const heading = headingOf(focused);
    for (const part of fresh.querySelectorAll("[data-live]")) if (byId(part.id)) update(byId(part.id), part);
    if (document.activeElement !== focused) focusOn(focused.id, heading);
  }

  function headingOf(element) {
    return byId(element.closest("#gpu-bookings") ? "gpu-bookings-heading" : "gpu-servers-heading");
  }

  function focusOn(id, otherwise) {
    (byId(id) ?? otherwise).focus({ preventScroll: true });
  }

  async function refresh() {
    const number = ++refreshes;
    let trouble = "The hub is not answering, so this page is out of date.";
    try {
      const response = await fetch(nowUrl, { headers, signal: AbortSignal.timeout(10000) });
      const text = await response.text();
      if (number !== refreshes) return; // a later one was asked for meanwhile
      if (response.ok) {
        merge(new DOMParser().parseFromString(text, "text/html"));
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
      if (response.status === 409) {
        say("gpu-outcome", `That server of ${name} had already ended, so nothing was stopped.`, "warning");
        return;
      }
      if (!response.ok) {
        const answer = await response.json().catch(() => ({}));
        throw new Error(answer.message ?? `the hub answered ${response.status}.`);
      }
      const state = response.status === 202 ? "is stopping" : "has stopped";
      say("gpu-outcome", `The server of ${name} ${state}.`, "success");
    } catch (error) {
      say("gpu-outcome", `The server of ${name} was not stopped: ${error.message}`, "danger");
    } finally {
      await refresh();
    }
  }

  // Returns the hub's answer, or throws an error that has its message.
  async function send(method, url, body) {
    const response = await fetch(url, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
      throw new Error("The hub is not answering.");
    });
    const answer = await response.json().catch(() => ({}));
    if (!response.ok) throw new Error(answer.message ?? `The hub answered ${response.status}.`);
    return answer;
  }

  // `act` returns what to say when it has worked.
  async function report(id, failure, act) {
    try {
      const outcome = await act();
      if (outcome) say(id, outcome, "success");
    } catch (error) {
      say(id, `${failure} ${error.message}`, "warning");
    }
    await refresh();
  }

  // Resolves to whether the admin agrees, and puts the focus back on the button that asked.
  function confirmed(id, name, button) {
    const [dialog, heading] = [byId(id), headingOf(button)];
    if (dialog.open) return false; // a second click, while the first one's answer was on its way
    dialog.querySelector("bdi").textContent = name;
    dialog.returnValue = "";
    dialog.showModal();
    return new Promise((resolve) => {
      const onClose = () => {
        focusOn(button.id, heading);
        resolve(Boolean(dialog.returnValue));
      };
      dialog.addEventListener("close", onClose, { once: true });
    });
  }

  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const clock = (time) =>
    new Date(time).toLocaleString("en-GB", {
      weekday: "short",
      day: "numeric",
      month: "short",
      hour: "2-digit",
      minute: "2-digit",
    });

  function remove({ name, removeUrl }) {
    report("gpu-outcome", `${name} was not removed.`, async () => {
      await send("DELETE", removeUrl);
      return `${name} is no longer in line.`;
    });
  }

  function extend({ name, extendUrl }) {
    report("gpu-outcome", `The server of ${name} was not extended.`, async () => {
      const answer = await send("POST", extendUrl, { gpu_duration: byId("gpu-extension").value });
      return `The server of ${name} runs until ${clock(answer.ends_at)}.`;
    });
  }

  function unbook({ name, unbookUrl }) {
    report("gpu-booking-outcome", `${name} was not deleted.`, async () => {
      await send("DELETE", unbookUrl);
      return `The booking ${name} is deleted.`;
    });
  }

  function showWhoIsInTheWay({ short_by, in_the_way }, leaving) {
    const advice = leaving.length
      ? "Those in bold would be stopped, each after a warning to its user. No other server is stopped."
      : in_the_way.length
        ? "These servers are in its way, but none can be stopped sooner and still get its warning."
        : "No server of this hub is in its way: other workloads have the GPUs, or nodes are missing.";
    byId("gpu-way-text").textContent = `The booking stands, but it lacks ${counted(short_by, "GPU")}. ${advice}`;
    const items = [...leaving, ...in_the_way.filter((each) => !each.would_stop_at)].map((each) => {
      const [item, name] = [document.createElement("li"), document.createElement("bdi")];
      name.textContent = each.server ? `${each.user} / ${each.server}` : each.user;
      const end = each.ends_at ? `ends ${clock(each.ends_at)}` : "no end time";
      item.append(name, `: ${counted(each.gpus, "GPU")}, ${end}.`);
      if (each.would_stop_at) item.append(` Would stop ${clock(each.would_stop_at)}.`);
      name.className = each.would_stop_at ? "fw-bold" : "";
      return item;
    });
    byId("gpu-way-servers").replaceChildren(...items);
    byId("gpu-way-servers").hidden = !items.length;
    byId("gpu-way-agree").hidden = !leaving.length;
    byId("gpu-way-agree").textContent = `Stop ${counted(leaving.length, "server")} for it`;
  }

  // `booking` is the hub's answer about it, if that is at hand.
  function makeWay(name, url, button, booking) {
    report("gpu-booking-outcome", `No way was made for ${name}.`, async () => {
      booking ??= await send("GET", url);
      if (!booking.short_by) return `The booking ${name} can be met.`;
      const leaving = booking.in_the_way.filter((each) => each.would_stop_at);
      showWhoIsInTheWay(booking, leaving);
      if (!(await confirmed("gpu-confirm-way", name, button))) return "";
      const { short_by } = await send("POST", `${url}/make-way`, { servers: leaving.map((each) => each.id) });
      const rest = short_by ? ` At its start it still lacks ${counted(short_by, "GPU")}.` : "";
      return `Way is being made for ${name}.${rest}`;
    });
  }

  async function book(form, button) {
    const { offer, groups, ...fields } = Object.fromEntries(new FormData(form));
    const body = { ...fields, ...JSON.parse(offer), weekly_until: fields.weekly_until || null };
    body.groups = groups.split(",").filter((group) => group.trim());
    const { url } = byId("gpu-bookings").dataset;
    try {
      const booking = await send("POST", url, body);
      form.reset();
      say("gpu-booking-outcome", `The booking ${booking.name} is made.`, "success");
      await refresh();
      if (booking.short_by) makeWay(booking.name, `${url}/${encodeURIComponent(booking.name)}`, button, booking);
    } catch (error) {
      say("gpu-book-refusal", `Nothing was booked. ${error.message}`, "warning");
    }
  }

  const actions = [
    ["stopUrl", "gpu-confirm", stop],
    ["removeUrl", "gpu-confirm-removal", remove],
    ["extendUrl", "gpu-confirm-extension", extend],
    ["unbookUrl", "gpu-confirm-unbooking", unbook],
  ];
  root.addEventListener("click", async ({ target }) => {
    const chosen = { ...target.dataset };
    if (chosen.wayUrl) makeWay(chosen.name, chosen.wayUrl, target);
    for (const [key, dialog, act] of actions) {
      if (chosen[key] && (await confirmed(dialog, chosen.name, target))) act(chosen);
    }
  });

  const form = byId("gpu-book-form");
  if (form) {
    form.elements.timezone.defaultValue = zone;
    byId("gpu-zones").append(...Intl.supportedValuesOf("timeZone").map((name) => new Option("", name)));
    let isSending = false; // Disabling the button would take the focus from it.
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      if (isSending) return;
      isSending = true;
      say("gpu-book-refusal", "");
      await book(form, byId("gpu-book-submit"));
      isSending = false;
    });
  }
  if (zone !== byId("gpu-week").dataset.zone) refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
})();
