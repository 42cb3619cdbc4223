import React from "react";

import { hubPage } from "./api";
import type { Standing } from "./change";
import { Command, type Shared, useShared } from "./context";
import { canNotify, setDesktop, wantsDesktop } from "./desktop";
import { dayAndTime, minutesAndSeconds, readyWords } from "./wording";

/** A button that is there only while its command applies. */
export function Offer(props: { command: string; label: string; isMain?: boolean }): React.JSX.Element | null {
  const { commands } = useShared().app;
  if (!commands.isEnabled(props.command)) return null;
  return (
    <button
      className={props.isMain ? "jp-Gpu-remedy" : "jp-Gpu-offer"}
      onClick={() => void commands.execute(props.command)}
    >
      {props.label}
    </button>
  );
}

function Changes({ isMain }: { isMain?: boolean }): React.JSX.Element {
  const { trans } = useShared();
  return (
    <>
      <Offer command={Command.get} label={trans.__("Get a GPU")} isMain={isMain} />
      <Offer command={Command.change} label={trans.__("Change GPU")} />
      <Offer command={Command.giveBack} label={trans.__("Give back")} />
    </>
  );
}

/** A few words on a wait, a hold or a change that is under way. */
function headline({ trans }: Shared, { place, state, what }: Standing): string {
  if (state === "switching") return trans.__("Your server is restarting");
  if (state === "held") return readyWords(trans, what);
  return place === null ? trans.__("In line for a GPU") : trans.__("Number %1 in line for a GPU", place);
}

function timeLeft({ change, trans }: Shared): string {
  return trans.__("%1 left", minutesAndSeconds(change.secondsLeft));
}

function DesktopChoice(): React.JSX.Element | null {
  const shared = useShared();
  const { trans } = shared;
  if (!canNotify()) return null;
  if (Notification.permission === "denied") {
    return <p>{trans.__("Your browser blocks desktop notifications from this site.")}</p>;
  }
  return (
    <label>
      <input
        type="checkbox"
        checked={wantsDesktop(shared)}
        onChange={(event) => void setDesktop(shared, event.target.checked)}
      />
      {trans.__("Notify me on the desktop")}
    </label>
  );
}

function Wait({ standing }: { standing: Standing }): React.JSX.Element {
  const shared = useShared();
  const { change, trans } = shared;
  const { message, state, what } = standing;
  return (
    <div className="jp-Gpu-notice jp-Gpu-countdown jp-mod-info">
      <h3>{headline(shared, standing)}</h3>
      {state === "held" && <p role="timer">{timeLeft(shared)}</p>}
      {state === "waiting" && (
        <>
          {change.turnBy !== null && (
            <p>{trans.__("Your turn comes by about %1.", dayAndTime(change.turnBy))}</p>
          )}
          <p>
            {trans.__(
              "You are waiting for %1. Keep working: nothing restarts until you say so.",
              what ?? trans.__("a GPU"),
            )}
          </p>
          {message && <p>{message}</p>}
          <DesktopChoice />
        </>
      )}
      {state === "held" && (
        <p>
          {trans.__(
            "Taking it restarts your server. Documents are saved, and notebooks lose their variables.",
          )}
        </p>
      )}
      <div className="jp-Gpu-offers">
        <Offer command={Command.take} label={trans.__("Take it")} isMain />
        <Offer
          command={Command.leaveLine}
          label={state === "held" ? trans.__("Let it go") : trans.__("Leave the line")}
        />
      </div>
    </div>
  );
}

function Outcome({ text }: { text: string }): React.JSX.Element {
  const { change, trans } = useShared();
  return (
    <div className="jp-Gpu-notice jp-Gpu-countdown">
      <p>{text}</p>
      <div className="jp-Gpu-offers">
        <Offer command={rejoinCommand(change.standing)} label={trans.__("Ask again")} isMain />
        <button className="jp-Gpu-offer" onClick={() => change.dismissOutcome()}>
          {trans.__("Dismiss")}
        </button>
      </div>
    </div>
  );
}

export function rejoinCommand(standing: Standing | null): string {
  return standing?.has_gpu ? Command.change : Command.get;
}

/** In the panel, above the figures. */
export function Offers(): React.JSX.Element | null {
  const { change, trans, warning } = useShared();
  const { outcome, standing } = change;
  if (!standing || (warning.stop && warning.stop.phase !== "announced")) return null;
  const { has_gpu, release, state } = standing;
  return (
    <>
      {state !== "none" && <Wait standing={standing} />}
      {outcome && <Outcome text={outcome} />}
      {release?.is_on && !warning.stop && (
        <div className="jp-Gpu-notice jp-Gpu-countdown jp-mod-info">
          <p>
            {trans.__(
              "The GPU goes back when this finishes. Once nothing has run for a minute, your server stops, and your notebooks lose their variables.",
            )}
          </p>
          <Offer command={Command.callOff} label={trans.__("Keep my GPU")} />
        </div>
      )}
      {release?.problem && (
        <div className="jp-Gpu-notice jp-Gpu-countdown">
          {trans.__("The GPU was not given back. %1", release.problem)}
        </div>
      )}
      {(has_gpu ? state !== "held" : state === "none" && !outcome) && (
        <div className="jp-Gpu-offers">
          <Changes isMain />
          <Offer command={Command.release} label={trans.__("Give the GPU back when this finishes")} />
        </div>
      )}
      <a
        className="jp-Gpu-link jp-Gpu-mine"
        href={hubPage("gpu/me")}
        target="_blank"
        rel="noreferrer"
        title={trans.__("Your limits, your servers and your past use")}
      >
        {trans.__("My GPUs")}
      </a>
    </>
  );
}

/** In the status bar. What is under way shows even if the user has hidden the GPU there. */
export function OffersStatus(): React.JSX.Element | null {
  const shared = useShared();
  const { app, change, preferences, trans, warning } = shared;
  const { standing } = change;
  if (!standing || (warning.stop && warning.stop.phase !== "announced")) return null;
  const show = () => void app.commands.execute(Command.show);
  if (standing.state !== "none") {
    return (
      <div className="jp-Gpu-offersStatus jp-mod-info">
        <button onClick={show}>
          {headline(shared, standing)}
          {standing.state === "held" && ` · ${timeLeft(shared)}`}
          {change.turnBy !== null && ` · ${trans.__("by about %1", dayAndTime(change.turnBy))}`}
        </button>
        <Offer command={Command.take} label={trans.__("Take it")} isMain />
        {standing.state === "waiting" && (
          <Offer command={Command.leaveLine} label={trans.__("Leave the line")} />
        )}
      </div>
    );
  }
  if (warning.stop) return null; // The countdown needs the room.
  if (standing.release?.is_on) {
    return (
      <div className="jp-Gpu-offersStatus jp-mod-info">
        <button onClick={show}>{trans.__("GPU goes back when this finishes")}</button>
        <Offer command={Command.callOff} label={trans.__("Keep my GPU")} />
      </div>
    );
  }
  if (!preferences.values.showInStatusBar) return null;
  return (
    <div className="jp-Gpu-offersStatus">
      <Changes />
    </div>
  );
}
