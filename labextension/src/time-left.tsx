import React from "react";

import { Command, type Shared, useShared } from "./context";
import { Offer } from "./offers";
import { reasonOf } from "./reasons";
import { type End, secondsUntil } from "./warning";
import { dayAndTime, lengthOfTime } from "./wording";

function left({ trans }: Shared, { at }: End): string {
  return trans.__("%1 left", lengthOfTime(trans, secondsUntil(at)));
}

function until({ trans }: Shared, { at, reason }: End): string {
  const time = dayAndTime(at);
  return reasonOf(trans, reason).until?.(time) ?? trans.__("Your server runs until %1.", time);
}

/** At the top of the panel, until a warning takes its place. */
export function TimeLeft(): React.JSX.Element | null {
  const shared = useShared();
  const { trans, warning } = shared;
  const { end, stop } = warning;
  if (!end || stop) return null;
  return (
    <div className="jp-Gpu-timeLeft">
      <h3>{left(shared, end)}</h3>
      <Offer command={Command.extendFor} label={trans.__("Extend…")} />
      <p>{until(shared, end)}</p>
    </div>
  );
}

/** In the status bar. */
export function TimeLeftStatus(): React.JSX.Element | null {
  const shared = useShared();
  const { app, preferences, trans, warning } = shared;
  const { end, stop } = warning;
  if (!end || stop || !preferences.values.showInStatusBar) return null;
  return (
    <div className="jp-Gpu-timeStatus">
      <button title={until(shared, end)} onClick={() => void app.commands.execute(Command.show)}>
        {left(shared, end)}
      </button>
      <Offer command={Command.extendFor} label={trans.__("Extend…")} />
    </div>
  );
}
