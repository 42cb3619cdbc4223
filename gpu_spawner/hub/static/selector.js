// Fits the count, the way to wait and the profile to the picked offer, and keeps the list fresh. The form works without it.
(() => {
  "use strict";
  const REFRESH_MS = 3000;
  const root = document.getElementById("gpu-selector");
  const one = (selector, parent = root) => parent.querySelector(selector);
  const all = (selector, parent = root) => [...parent.querySelectorAll(selector)];
  const count = one("#gpu-count");
  const form = count.form;
  const none = one("#gpu-none");
  const own = one("#gpu-own");
  const last = one("#gpu-last"); // null for someone who has had no GPU
  const outlook = one("#gpu-outlook");
  const waitPart = one("#gpu-wait-part");
  const waits = all("[name=gpu_wait]"); // the best first, and "Do not wait" last
  const [duration, account, borrow] = ["duration", "account", "borrow"].map((name) => one(`#gpu-${name}`));
  const kept = JSON.parse(one("#gpu-kept-profile").textContent);
  let isStale = false;
  let isKept = "kept" in one("#gpu-models").dataset; // the choice was refused, and has not been changed since
  let chosenWait = one("#gpu-models").dataset.wait;
  let answer = { question: "", start: "" }; // what the hub last said would come of a choice
  let asked = ""; // the choice in the latest refresh
  let latest, timer; // a token of that refresh, and the timer of the next
  let hasChosenProfile = false;
  let leftProfile = null; // the slug that was checked before the script switched to another

  const rows = (parent) => all("[data-offer]", parent);
  const keys = (parent) => `${rows(parent).map((row) => row.dataset.offer)}`;
  const rowOf = (kind) => rows().find((row) => row.dataset.offer === kind);
  const pickedRow = () => rows().find((row) => one("input", row).checked);
  const chosenKind = () => pickedRow()?.dataset.offer;
  const counts = (row) => (row ? one("[data-now]", row).dataset : { now: 0, ever: 0 });
  const hasLoans = (row) => "lentEver" in counts(row);
  const most = (row, when, mayBorrow = borrow.checked) =>
    Number(counts(row)[mayBorrow && hasLoans(row) ? { now: "lentNow", ever: "lentEver" }[when] : when]);
  const mostEver = (row) => most(row, "ever", true);

  function showCount(row, wanted) {
    const length = Math.max(mostEver(row), wanted, 1);
    // Rebuilding or moving a list that has not changed would close it under the user's pointer.
    if (count.length !== length || count.options[0].text === "1") {
      count.replaceChildren(...Array.from({ length }, (_, i) => new Option(`${i + 1} GPU${i ? "s" : ""}`, i + 1)));
    }
    if (count.value !== `${wanted || 1}`) count.value = wanted || 1;
    if (count.parentElement !== (row ?? root)) (row ?? root).append(count);
    count.hidden = length === 1;
  }

  // The counts cannot tell how long a GPU is free for, or when it will be. Where that matters, the hub is asked.
  function question() {
    if (!("asksHub" in one("#gpu-notes").dataset)) return "";
    const fields = [...new FormData(form)].filter(([name]) => /^(gpu-(offer|count)|profile|profile-option-.*)$/.test(name));
    const terms = { "gpu-duration": duration.value, "gpu-account": account.value, "gpu-borrow": borrow.checked };
    return `${new URLSearchParams({ "gpu-offer": "none", ...Object.fromEntries(fields), ...terms, gpu_wait: chosenWait })}`;
  }

  // What is hidden is disabled too, so that it is left out of the request.
  function showTerms(row, wanted, start) {
    const profile = own.checked && currentProfile();
    const mayGetGpu = row || own.checked || (none.checked && "mayAddGpu" in none.dataset);
    for (const select of [duration, account]) {
      // An account may be what brings a GPU into the list.
      select.disabled = one(`#${select.id}-part`).hidden = !select.length || !(mayGetGpu || select === account);
    }
    const [offers, needed] = profile ? [profile.gets.map(rowOf), profile.count] : [[row], wanted];
    const isTaken = start ? !["now", "soon"].includes(start) : offers.every((each) => most(each, "now", false) < needed);
    borrow.disabled = one("#gpu-borrow-part").hidden = !(offers.some(hasLoans) && (isTaken || borrow.checked));
    borrow.required = !borrow.disabled && offers.every((each) => most(each, "ever", false) < needed);
  }

  // A GPU that looks free may still be refused. Then waiting is on offer, but is not picked for the user.
  function showWait(row, isFull, start) {
    const profile = own.checked && currentProfile();
    const isShort = (kind) => most(rowOf(kind), "now") < profile.count;
    const isOwnTaken = profile && !start && profile.gets.every(isShort);
    // A kept choice may be "No GPU", if it was a hook that added the GPU.
    const mayBeTaken = isKept || isOwnTaken || ((row || profile) && "unsure" in one("#gpu-notes").dataset);
    const open = waits.filter(({ value }) => (value ? row || value !== "background" : !isFull));
    waitPart.hidden = waitPart.disabled = !(isFull || mayBeTaken) || !open.some(({ value }) => value);
    for (const input of waits) input.closest("div").hidden = !open.includes(input);
    one("#gpu-wait-legend").hidden = isFull;
    const picked = open.find(({ value }) => value === chosenWait) ?? open[0];
    if (picked) picked.checked = true;
    return !waitPart.hidden && Boolean(picked.value);
  }

  // A refresh leaves the choice alone, and says if it is gone: nobody should start on a GPU that they did not pick.
  // What is picked is never disabled, because a disabled control is left out of the request.
  function update(wanted = Number(count.value)) {
    const picked = pickedRow();
    if (!picked) wanted = 0;
    for (const row of rows()) {
      one("input", row).disabled = row !== picked && !mostEver(row);
      row.classList.toggle("bg-body-secondary", row === picked);
      row.classList.toggle("text-body-secondary", one("input", row).disabled);
    }
    showCount(picked, wanted);
    const isAnswered = answer.question === question();
    const start = isAnswered ? answer.start : "";
    if (question() !== asked && root.dataset.refreshUrl) refresh();
    outlook.classList.toggle("invisible", !isAnswered);
    outlook.classList.toggle("text-warning-emphasis", start === "never");
    showTerms(picked, wanted, start);
    const isShort = start && start !== "never" ? start === "in_line" : wanted > most(picked, "now");
    const [isFull, isGone] = [picked ? isShort : own.checked && start === "in_line", wanted > most(picked, "ever")];
    const detail = { waits: showWait(picked, isFull && !isGone, start), count: wanted };
    const topics = picked && !isFull ? one("input", picked).getAttribute("aria-describedby").split(" ") : [];
    for (const text of all("[id^=gpu-about-]")) text.hidden = !topics.includes(text.id);
    if (last) one("button", last).disabled = Number(last.dataset.count) > mostEver(rowOf(last.dataset.key));

    let status = isStale ? "The hub is not answering, so these counts may be out of date." : "";
    if (borrow.required && !borrow.checked && wanted <= mostEver(picked)) status = "To have this, agree to borrow it.";
    else if (isGone) status = "Your choice cannot be had now. Pick another.";
    else if (start && "needsLessTime" in answer) status = `Choose a shorter time${detail.waits ? ", or wait" : ""}.`;
    else if (isFull) status = `Your choice is not free now.${picked && waits.length > 2 ? " How do you want to wait?" : ""}`;
    say("#gpu-status", whyNotProfile() || status);
    root.dispatchEvent(new CustomEvent("gpu-choice", { bubbles: true, detail }));
  }

  function choose(wanted) {
    isKept = false;
    update(wanted);
    fitProfileToGpu();
    afterProfileChange();
  }

  function say(selector, text) {
    if (one(selector).textContent !== text) one(selector).textContent = text;
  }

  // The profiles are KubeSpawner's or fancy-profiles' part of the form. See admission/profiles.py for the rules.
  const profiles = () => JSON.parse(one("#gpu-profiles").textContent);
  const isBase = (profile) => !Object.keys(profile.changed).length;
  const othersWithoutGpu = (current) => profiles().filter((p) => !p.gpu && isBase(p) && p.slug !== current?.slug);

  // A site's own template may have a list where KubeSpawner has radio buttons.
  function checkProfile(slug) {
    const controls = all("input[type=radio]:is([name=profile], [name=select-profile]), [name=profile] option", form);
    const control = controls.find((each) => each.value === slug && !each.readOnly && !each.disabled);
    if (control?.type === "radio") control.click();
    else if (control) {
      control.selected = true;
      control.closest("select").dispatchEvent(new Event("change", { bubbles: true }));
    }
    return Boolean(control);
  }

  function currentProfile() {
    const fields = new FormData(form);
    const slug = fields.get("profile");
    const isPicked = (profile) =>
      Object.entries(profile.changed).every(([key, value]) => fields.get(`profile-option-${slug}--${key}`) === value);
    const [base, ...options] = profiles().filter((p) => (slug ? p.slug === slug : p.is_default) && isPicked(p));
    if (options.length < 2) return options[0] ?? base;
    // The hub has worked out each option by itself. One may add the GPU while another picks the node.
    const { count } = options.findLast((each) => each.count !== base.count) ?? base;
    const lists = options.map((each) => each.reaches).filter((kinds) => `${kinds}` !== `${base.reaches}`);
    const reaches = (lists[0] ?? base.reaches).filter((kind) => lists.every((kinds) => kinds.includes(kind)));
    return { ...base, reaches, count, gpu: count ? `${count} ${count > 1 ? "GPUs" : "GPU"}` : "" };
  }

  function bestProfile(kind) {
    const rank = (each) => 4 * each.gets.includes(kind) + 2 * Boolean(each.gpu) + isBase(each);
    return profiles().filter((each) => each.reaches.includes(kind)).sort((a, b) => rank(b) - rank(a))[0];
  }

  function whyNotProfile() {
    const [kind, current] = [chosenKind(), currentProfile()];
    const best = kind && current && !current.reaches.includes(kind) && bestProfile(kind);
    return best ? `The profile ${current.title} cannot have this GPU. Choose the profile ${best.title} below.` : "";
  }

  function switchProfile(profile, reason) {
    const before = currentProfile().slug;
    if (!profile || !isBase(profile) || !checkProfile(profile.slug)) return;
    leftProfile ??= before;
    say("#gpu-profile-note", `The profile is now ${profile.title}, which ${reason}.`);
  }

  // The user has changed the GPU. A profile that they chose gives way only to a click on "No GPU".
  function fitProfileToGpu() {
    const [kind, current] = [chosenKind(), currentProfile()];
    const hasLeftOneWithoutGpu = !hasChosenProfile && othersWithoutGpu(current).some((p) => p.slug === leftProfile);
    if (!current) return;
    if (none.checked && (current.gpu || hasLeftOneWithoutGpu)) {
      const others = othersWithoutGpu(current);
      const profile = others.find((each) => each.slug === leftProfile) ?? others.find((each) => each.is_default);
      switchProfile(profile ?? others[0], "has no GPU");
    } else if (kind && !hasChosenProfile && !current.reaches.includes(kind)) {
      switchProfile(bestProfile(kind), "can have this GPU");
    }
  }

  // "No GPU" is never left checked above a profile that has one.
  function showOwnGpu() {
    const current = currentProfile();
    const part = one("#gpu-own-part");
    if (!current?.gpu) {
      if (own.checked) none.checked = true;
    } else {
      say("#gpu-own-name", `${current.slug ? `The profile ${current.title} has` : "This hub's default:"} ${current.gpu}`);
      if (none.checked && (current.slug || part.hidden)) own.checked = true;
    }
    part.hidden = !current?.gpu;
    none.disabled = Boolean(current?.slug && current.gpu) && !othersWithoutGpu(current).length;
  }

  function restoreKeptProfile() {
    const { profile, ...options } = kept;
    if (!profile || hasChosenProfile || !checkProfile(profile)) return;
    for (const [key, value] of Object.entries(options)) {
      const select = form.elements[`profile-option-${profile}--${key}`];
      if ([...(select?.options ?? [])].some((each) => each.value === value)) select.value = value;
    }
  }

  // fancy-profiles takes its options only from a link's fragment, which it reads once the page is parsed.
  function passKeptProfileToFancyProfiles() {
    if (!kept.profile || !window.profileList || location.hash) return;
    const values = {};
    for (const [key, value] of Object.entries(kept).filter(([, value]) => value)) {
      const option = key.replace(/--unlisted-choice$/, "");
      if (option === key) values[key] ??= value;
      else Object.assign(values, { [option]: "unlisted_choice", [`${option}:unlisted_choice`]: value });
    }
    history.replaceState(null, "", `#${new URLSearchParams({ "fancy-forms-config": JSON.stringify(values) })}`);
  }

  // React shows a click's result a moment later.
  const afterProfileChange = () =>
    setTimeout(() => {
      showOwnGpu();
      update();
    });

  const renew = (shown, fresh) => shown.isEqualNode(fresh) || shown.replaceWith(fresh.cloneNode(true));

  // What is picked in a list stays, even if it is no longer on offer: the hub then says why it refuses.
  function renewOptions(select, fresh) {
    const { value } = select;
    const options = [...fresh.options].map((each) => new Option(each.text, each.value));
    if (value && !options.some((each) => each.value === value)) options.push(select.selectedOptions[0]);
    const texts = (list) => JSON.stringify([...list].map((each) => each.text));
    if (texts(options) === texts(select.options)) return;
    select.replaceChildren(...options);
    select.value = value;
  }

  // The inputs stay, and so do the user's choice and the keyboard focus.
  function merge(fresh, question) {
    window.gpuLocalTimes?.(fresh);
    for (const element of all("[data-without-script]", fresh)) element.remove();
    const said = one("#gpu-answer", fresh);
    answer = { question, start: "", ...said?.dataset };
    if (outlook.innerHTML !== (said?.innerHTML ?? "")) outlook.replaceChildren(...(said?.childNodes ?? []));
    for (const select of [duration, account]) renewOptions(select, one(`#${select.id}`, fresh));
    for (const part of all("[data-live]", fresh)) renew(one(`#${part.id}`), part);
    const [picked, focused] = [pickedRow(), document.activeElement];
    const isSameList = keys(fresh) === listed;
    listed = keys(fresh);
    const pairs = rows(fresh).map((row) => [rowOf(row.dataset.offer), row]);
    for (const part of ["[data-now]", "[data-note]"]) {
      for (const [shown, row] of pairs) if (shown) renew(one(part, shown), one(part, row));
    }
    if (isSameList) return;
    const list = one("#gpu-offers", fresh);
    if (picked && !pairs.some(([shown]) => shown === picked)) {
      const group = picked.parentElement;
      for (const row of rows(group)) if (row !== picked) row.remove();
      Object.assign(one("[data-now]", picked).dataset, { now: 0, ever: 0 });
      for (const key of ["lentNow", "lentEver"]) delete counts(picked)[key];
      one("[data-note]", picked).replaceChildren();
      one("[data-free]", picked).textContent = "no longer on offer";
      list.lastElementChild.append(group);
    }
    for (const [shown, row] of pairs) {
      one("input", row).checked = false;
      if (shown) row.replaceWith(shown);
    }
    one("#gpu-offers").replaceWith(list);
    focused.focus({ preventScroll: true });
  }

  // A new choice begins a refresh at once, and the answer to an earlier one is then dropped.
  async function refresh() {
    clearTimeout(timer);
    const mine = (latest = {});
    const choice = (asked = question());
    if (!document.hidden) {
      try {
        const query = new URL(form.getAttribute("action"), location).searchParams;
        const token = query.getAll("_xsrf").pop() ?? form.elements._xsrf?.value;
        const response = await fetch(root.dataset.refreshUrl + (choice && `&${choice}`), {
          headers: { "X-XSRFToken": token },
          signal: AbortSignal.timeout(10000),
        });
        const { html } = await response.json();
        if (mine !== latest) return;
        merge(new DOMParser().parseFromString(html, "text/html").getElementById("gpu-selector"), choice);
        isStale = false;
      } catch {
        if (mine !== latest) return;
        isStale = true;
      }
    }
    timer = setTimeout(refresh, REFRESH_MS);
    showOwnGpu();
    update();
  }

  let listed = keys(root); // as the hub last gave them, which is without a picked offer that has gone
  all("[data-without-script]").forEach((element) => element.remove());
  one("#gpu-count-part").replaceWith(count);
  count.setAttribute("aria-label", "Number of GPUs");
  if (last) {
    one("#gpu-first-line").append(last);
    one("button", last).hidden = false;
    one("button", last).addEventListener("click", () => {
      one("input", rowOf(last.dataset.key)).checked = true;
      const terms = question() ? JSON.parse(last.dataset.terms) : {}; // or else the form does not ask for them
      for (const select of [duration, account]) {
        const value = terms[select.name.replace("-", "_")] ?? "";
        const isListed = [...select.options].some((each) => each.value === value);
        if (value && !isListed && select === duration) select.add(new Option(value, value));
        if (isListed || select === duration) select.value = value;
      }
      choose(Number(last.dataset.count));
    });
  }
  root.addEventListener("change", ({ target }) => {
    if (waits.includes(target)) {
      chosenWait = target.value;
      update();
    } else if ([count, duration, account, borrow].includes(target)) choose();
    else choose(Math.max(1, Math.min(count.value, most(pickedRow(), "now"))));
  });
  for (const type of ["click", "change"]) {
    form.addEventListener(type, (event) => {
      if (root.contains(event.target)) return;
      // A click that the script makes on a radio button is followed by a change that the browser trusts.
      if (event.isTrusted && (type === "click" || event.target.type !== "radio")) {
        hasChosenProfile = true;
        say("#gpu-profile-note", "");
      }
      afterProfileChange();
    });
  }
  root.append(Object.assign(document.createElement("input"), { type: "hidden", name: "gpu-selector-script" }));
  update();

  // The profiles come after this script in the page, and fancy-profiles draws them later still.
  function startWithProfiles() {
    const needsProfiles = profiles().some((each) => each.slug) || kept.profile;
    if (needsProfiles && !new FormData(form).has("profile")) return;
    drawing.disconnect();
    if (kept.profile && window.profileList) history.replaceState(null, "", location.pathname + location.search);
    restoreKeptProfile();
    setTimeout(() => {
      if (chosenKind()) fitProfileToGpu();
      afterProfileChange();
    });
  }
  const drawing = new MutationObserver(() => document.readyState === "complete" && startWithProfiles());
  drawing.observe(form, { childList: true, subtree: true });
  document.addEventListener("readystatechange", passKeptProfileToFancyProfiles, { once: true });
  window.addEventListener("load", startWithProfiles);
  if (root.dataset.refreshUrl && !latest) timer = setTimeout(refresh, REFRESH_MS);
})();
