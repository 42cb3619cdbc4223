// Lets only valid combinations be picked, and keeps the counts fresh. The form works without it.
(() => {
  "use strict";
  const REFRESH_MS = 3000;
  const root = document.getElementById("gpu-selector");
  const one = (selector, parent = root) => parent.querySelector(selector);
  const all = (selector, parent = root) => [...parent.querySelectorAll(selector)];
  const count = one("#gpu-count");
  const slice = one("#gpu-slice");
  const modes = all("[name=gpu_mode]");
  const wait = one("#gpu-wait"); // null on a hub that has no line
  let isStale = false;

  const choicesOf = (row) =>
    all("[data-mode]", row).map(({ dataset }) => ({
      ...dataset,
      most: Number(wait?.checked ? dataset.ever : dataset.now),
    }));

  // Rebuilding a list that has not changed would close it under the user's pointer.
  function setOptions(select, options, value) {
    const text = (list) => JSON.stringify([...list].map((o) => [o.value, o.text, o.disabled]));
    if (text(select.options) !== text(options)) select.replaceChildren(...options);
    select.value = value;
  }

  function option(value, text, disabled) {
    return Object.assign(new Option(text, value), { disabled });
  }

  // After the user's own change, move what no longer fits to something that does. After a refresh, leave
  // the choice alone and say that it is gone: nobody should start on a GPU that they did not pick.
  // What is picked is never disabled, because a disabled control is left out of the request.
  function update(mayAdjust) {
    const model = one("[name=gpu_model]:checked");
    const choices = choicesOf(model.closest("[data-model]"));
    const open = choices.filter((choice) => choice.most > 0);
    const pick = (current, valid) => (mayAdjust && !valid.includes(current) ? (valid[0] ?? "") : current);

    const mode = pick(modes.find((input) => input.checked).value, open.map((choice) => choice.mode));
    for (const input of modes) {
      input.checked = input.value === mode;
      input.disabled = !input.checked && !open.some((choice) => choice.mode === input.value);
      input.parentElement.hidden = !input.checked && !choices.some((choice) => choice.mode === input.value);
    }

    const inMode = choices.filter((choice) => choice.mode === mode);
    const profile = pick(slice.value, inMode.filter((c) => c.most > 0).map((c) => c.profile));
    const slices = inMode.map((c) => option(c.profile, c.slice, !c.most && c.profile !== profile));
    const chosen = inMode.find((choice) => choice.profile === profile);
    setOptions(slice, chosen ? slices : [option(profile, profile, false), ...slices], profile);

    const most = chosen?.most ?? 0;
    const before = Number(count.value);
    const wanted = !model.value ? 0 : mayAdjust ? Math.max(1, Math.min(before, most)) : before;
    const numbers = wanted ? Array.from({ length: Math.max(most, wanted) }, (_, i) => i + 1) : [0];
    setOptions(count, numbers.map((n) => option(n, n || "No GPU", n > most && n !== wanted)), wanted);

    for (const row of all("[data-model]")) {
      const input = one("input", row);
      input.disabled = Boolean(input.value) && !input.checked && !choicesOf(row).some((c) => c.most > 0);
      row.classList.toggle("bg-body-tertiary", input.checked);
      row.classList.toggle("text-body-secondary", input.disabled);
    }
    one("#gpu-options").hidden = !model.value;
    one("#gpu-slice-part").hidden = mode !== "mig";
    one("#gpu-count-part").hidden = mode !== "exclusive";

    let status = isStale ? "The hub is not answering, so these counts may be out of date." : "";
    if (wanted > most) status = "Your choice is no longer free. Pick another, or wait until it is.";
    else if (wanted > Number(chosen?.now)) status = "Your choice is not free now, so you will wait in line.";
    if (one("#gpu-status").textContent !== status) one("#gpu-status").textContent = status;
  }

  function copyContent(from, to) {
    if (to.innerHTML !== from.innerHTML) to.replaceChildren(...from.childNodes);
  }

  // The inputs stay in place, and so do the user's choice and the keyboard focus.
  function merge(fresh) {
    if (wait) wait.parentElement.hidden = !wait.checked && one("#gpu-wait-part", fresh).hidden;
    for (const part of all("[data-live]", fresh)) copyContent(part, one(`#${part.id}`));
    const rows = new Map(all("[data-model]").map((row) => [row.dataset.model, row]));
    let previous = rows.get("");
    rows.delete("");
    for (const row of all("[data-model]", fresh).slice(1)) {
      const shown = rows.get(row.dataset.model);
      rows.delete(row.dataset.model);
      if (shown) copyContent(one("[data-details]", row), one("[data-details]", shown));
      else previous.after(row);
      previous = shown ?? row;
    }
    for (const gone of rows.values()) {
      if (one("input", gone).checked) all("[data-mode]", gone).forEach((line) => line.remove());
      else gone.remove();
    }
  }

  async function refresh() {
    if (!document.hidden) {
      try {
        const token = new URL(count.form.getAttribute("action"), location).searchParams.getAll("_xsrf").pop();
        const response = await fetch(root.dataset.refreshUrl, {
          headers: { "X-XSRFToken": token },
          signal: AbortSignal.timeout(10000),
        });
        const { html } = await response.json();
        merge(new DOMParser().parseFromString(html, "text/html").getElementById("gpu-selector"));
        isStale = false;
      } catch {
        isStale = true;
      }
      update(false);
    }
    setTimeout(refresh, REFRESH_MS);
  }

  all("[data-without-script]").forEach((element) => element.remove());
  all("[data-with-script]").forEach((element) => (element.hidden = false));
  count.removeAttribute("aria-describedby");
  one("#gpu-model-legend").classList.add("visually-hidden");
  one("#gpu-options").append(one("#gpu-count-part"));
  root.addEventListener("change", (event) => {
    // A new model starts from its best free mode, not from the one that the last model happened to have.
    if (event.target.name === "gpu_model") modes[0].checked = true;
    update(true);
  });
  update(true);
  if (root.dataset.refreshUrl) setTimeout(refresh, REFRESH_MS);
})();
