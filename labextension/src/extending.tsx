import { Dialog, Notification } from "@jupyterlab/apputils";
import React, { useState } from "react";

import { exchange, hasStatus } from "./api";
import type { Shared } from "./context";
import { DELAY_MS, secondsUntil } from "./warning";
import { dayAndTime, lengthOfTime } from "./wording";

const HOUR = 3600;
// The hub's own limit on any duration.
const LONGEST = 366 * 24 * HOUR;

let isExtending = false;

/** Asks for the user's usual duration, in one click. If the hub refuses that, the user can choose another. */
export async function extend(shared: Shared): Promise<void> {
  if (isExtending) return; // a double click
  isExtending = true;
  try {
    const refusal = await ask(shared, {});
    if (refusal) await extendFor(shared, refusal);
  } finally {
    isExtending = false;
  }
}

/** Lets the user choose a duration, until the hub grants one or the user gives up. */
export async function extendFor(shared: Shared, refusal: string | null = null): Promise<void> {
  const { trans, warning } = shared;
  if (!warning.end) return;
  const { at, maxDuration } = warning.end;
  // The first whole hour that adds half an hour or more.
  let seconds = Math.min(maxDuration ?? LONGEST, HOUR * Math.ceil(secondsUntil(at) / HOUR + 0.5));
  do {
    const onChange = (chosen: number) => (seconds = chosen);
    const dialog = new Dialog({
      title: trans.__("Extend your time with this GPU"),
      body: <Choice shared={shared} refusal={refusal} seconds={seconds} onChange={onChange} />,
      buttons: [Dialog.cancelButton(), Dialog.okButton({ label: trans.__("Extend") })],
      focusNodeSelector: "input",
    });
    if (!(await dialog.launch()).button.accept) return;
    refusal =
      seconds > 0
        ? await ask(shared, { gpu_duration: `${seconds}s` })
        : trans.__("Say for how long you need the GPU.");
  } while (refusal);
}

/** Returns the hub's refusal, if any. Every page hears of the new end from the server. */
async function ask({ app, trans, warning }: Shared, request: object): Promise<string | null> {
  const before = warning.end?.at ?? 0;
  let seconds: number | null;
  try {
    const server = app.serviceManager.serverSettings;
    ({ seconds } = await exchange<{ seconds: number | null }>(server, "extend", request));
  } catch (error) {
    if (hasStatus(error, 400) || hasStatus(error, 409)) return (error as Error).message;
    throw error;
  }
  const at = seconds === null ? Infinity : Date.now() + 1000 * seconds;
  if (at < before + DELAY_MS) {
    return trans.__("That adds no time: your server already runs until %1.", dayAndTime(before));
  }
  const message =
    seconds === null
      ? trans.__("Extended. Your server has no end time now.")
      : trans.__("Extended until %1.", dayAndTime(at));
  Notification.success(message, { autoClose: 5000 });
  return null;
}

interface ChoiceProps {
  shared: Shared;
  refusal: string | null;
  seconds: number;
  onChange: (seconds: number) => void;
}

function Choice({ shared, refusal, seconds, onChange }: ChoiceProps): React.JSX.Element {
  const { trans, warning } = shared;
  const [fields, setFields] = useState({
    hours: String(Math.floor(seconds / HOUR)),
    minutes: String(Math.floor((seconds % HOUR) / 60)),
  });
  const [chosen, setChosen] = useState(seconds);
  const field = (name: keyof typeof fields, label: string) => (
    <label>
      <input
        type="number"
        className="jp-mod-styled"
        min={0}
        step="any"
        value={fields[name]}
        onChange={({ target }) => {
          const next = { ...fields, [name]: target.value };
          const total = Math.round(HOUR * Number(next.hours) + 60 * Number(next.minutes));
          setFields(next);
          setChosen(total);
          onChange(total);
        }}
      />
      {label}
    </label>
  );
  const most = warning.end?.maxDuration;
  return (
    <div className="jp-Gpu-extending">
      {refusal && (
        <p role="alert" className="jp-Gpu-notice">
          {refusal}
        </p>
      )}
      <p>{trans.__("For how long do you need it, from now?")}</p>
      {most ? <p>{trans.__("You can ask for up to %1.", lengthOfTime(trans, most))}</p> : null}
      <div>
        {field("hours", trans.__("hours"))}
        {field("minutes", trans.__("minutes"))}
      </div>
      <p role="status">
        {chosen > 0 &&
          chosen <= LONGEST &&
          trans.__("That is until %1.", dayAndTime(Date.now() + 1000 * chosen))}
      </p>
    </div>
  );
}
