import React from "react";

import { Command, type Shared, useShared } from "./context";
import { Offer } from "./offers";
import { type Reason, reasonOf } from "./reasons";
import type { Stop } from "./warning";
import { minutesAndSeconds } from "./wording";

/** A few words on where the stop stands. They name the time that is left, unless `timeOfDay` is given. */
export function briefly({ trans, warning }: Shared, { phase }: Stop, timeOfDay?: string): string {
  if (phase === "done") return trans.__("Server stopped");
  if (phase === "begun") return trans.__("Server is being stopped");
  if (warning.secondsLeft === 0) {
    return warning.isConnected ? trans.__("Server is about to stop") : trans.__("Server may have stopped");
  }
  return timeOfDay
    ? trans.__("Server stops at %1", timeOfDay)
    : trans.__("Server stops in %1", minutesAndSeconds(warning.secondsLeft));
}

export function actionOf({ app, trans }: Shared, { phase, reason }: Stop): Reason["remedy"] {
  const { remedy, restarts } = reasonOf(trans, reason);
  if (phase === "done") {
    return {
      label: restarts ? trans.__("Open it again") : trans.__("Start it again"),
      command: "hub:restart",
    };
  }
  return phase === "announced" && remedy && app.commands.isEnabled(remedy.command) ? remedy : undefined;
}

function ActionButton({ stop }: { stop: Stop }): React.JSX.Element | null {
  const shared = useShared();
  const action = actionOf(shared, stop);
  if (!action) return null;
  return (
    <button className="jp-Gpu-remedy" onClick={() => void shared.app.commands.execute(action.command)}>
      {action.label}
    </button>
  );
}

/** At the top of the panel. */
export function Countdown(): React.JSX.Element | null {
  const shared = useShared();
  const { documents, trans, warning } = shared;
  const { stop } = warning;
  if (!stop) return null;
  const { before, after, remedy } = reasonOf(trans, stop.reason);
  const { areSaved, unsaved } = documents;
  const isDone = stop.phase === "done";
  return (
    <div className="jp-Gpu-notice jp-Gpu-countdown">
      <p role="timer">{briefly(shared, stop)}</p>
      <p>{isDone ? after : trans.__("%1 Your notebooks will lose their variables.", before)}</p>
      {areSaved && <p>{trans.__("The documents in this tab are saved.")}</p>}
      {unsaved.map(({ path, copy }) => (
        <p key={path}>
          {copy === null
            ? trans.__("%1 could not be saved. Its changes are only in this tab.", path)
            : trans.__("%1 could not be saved. Your changes are in %2.", path, copy)}
        </p>
      ))}
      <div className="jp-Gpu-offers">
        <ActionButton stop={stop} />
        {remedy?.command === Command.extend && (
          <Offer command={Command.extendFor} label={trans.__("Choose how long…")} />
        )}
      </div>
    </div>
  );
}

/** In the status bar. */
export function CountdownStatus(): React.JSX.Element | null {
  const shared = useShared();
  const { app, trans, warning } = shared;
  const { stop } = warning;
  if (!stop) return null;
  const { before, after } = reasonOf(trans, stop.reason);
  return (
    <div className="jp-Gpu-countdownStatus">
      <button
        title={stop.phase === "done" ? after : before}
        onClick={() => void app.commands.execute(Command.show)}
      >
        {briefly(shared, stop)}
      </button>
      <ActionButton stop={stop} />
    </div>
  );
}
