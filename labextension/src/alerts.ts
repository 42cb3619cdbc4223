import { Notification } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { TranslationBundle } from "@jupyterlab/translation";

import { Command, type Shared } from "./context";
import { actionOf, briefly } from "./countdown";
import type { Unsaved } from "./documents";
import { rejoinCommand } from "./offers";
import { reasonOf } from "./reasons";
import type { Stop } from "./warning";
import { minutesAndSeconds, readyWords, shortened, timeOfDay } from "./wording";

const LAST_CALL_SECONDS = 60;
const RAISED = "jp-Gpu-alerting";
// JupyterLab cuts a notification off after 140 characters.
const LONGEST_MESSAGE = 140;
const LONGEST_NAME = 36;
const LONGEST_PATH = 60;

interface Alert {
  type: Notification.TypeOptions;
  message: string;
  action?: { label: string; command: string; args?: Record<string, string> };
}

/**
 * Tells of a stop, and of a GPU that is ready, in notifications and in the tab's title, which take neither the keyboard nor a turn among
 * dialogs. A notification names the time of day: one that counted down would reopen each second after it was
 * closed, and a screen reader would never finish it.
 */
export class Alerts {
  /** The ids of the notifications, by what each is about. One that the user has closed stays closed. */
  private shown = new Map<string, string>();
  private titlePrefix = "";

  constructor(private shared: Shared) {
    shared.warning.changed.connect(() => this.update());
    shared.change.changed.connect(() => this.update());
    shared.documents.changed.connect(() => this.update());
    this.update();
  }

  private update(): void {
    const { documents, trans, warning } = this.shared;
    const { stop } = warning;
    // A copy is still mentioned after the warning, until its document is saved or closed.
    const unsaved = documents.unsaved.filter(({ copy }) => stop ?? copy);
    const isRunning = stop?.phase !== "done";
    const wanted = new Map<string, Alert>();
    for (const each of unsaved) {
      wanted.set(JSON.stringify([each, isRunning]), aboutDocument(trans, each, isRunning));
    }
    if (stop) wanted.set(...this.aboutStop(stop));
    if (isRunning) for (const each of this.aboutChange()) wanted.set(...each);

    for (const [key, id] of this.shown) {
      if (wanted.has(key)) continue;
      Notification.dismiss(id);
      this.shown.delete(key);
    }
    for (const [key, alert] of wanted) if (!this.shown.has(key)) this.shown.set(key, this.show(alert));
    document.body.classList.toggle(RAISED, stop !== null || wanted.has("held"));
    this.setTitlePrefix(this.titleWords());
  }

  private titleWords(): string {
    const { change, trans, warning } = this.shared;
    const [{ standing }, { stop }] = [change, warning];
    if (stop) return `⚠ ${briefly(this.shared, stop, timeOfDay(stop.at))} · `;
    if (standing?.state !== "held") return "";
    return `${minutesAndSeconds(change.secondsLeft)} ${readyWords(trans, standing.what)} · `;
  }

  private *aboutChange(): Generator<[string, Alert]> {
    const { change, trans } = this.shared;
    const { outcome, secondsLeft, standing } = change;
    if (standing?.state === "held") {
      const message = trans.__(
        "%1. It is held until %2. Taking it restarts your server.",
        readyWords(trans, standing.what),
        timeOfDay(Date.now() + 1000 * secondsLeft),
      );
      yield [
        "held",
        { type: "success", message, action: { label: trans.__("Take it"), command: Command.take } },
      ];
    }
    if (outcome) {
      const action =
        outcome.length > LONGEST_MESSAGE
          ? { label: trans.__("Read on"), command: Command.show }
          : { label: trans.__("Ask again"), command: rejoinCommand(standing) };
      yield [`outcome ${outcome}`, { type: "warning", message: outcome, action }];
    }
    if (standing?.release?.problem) {
      const message = trans.__("The GPU was not given back. %1", standing.release.problem);
      yield [message, { type: "error", message }];
    }
  }

  private aboutStop(stop: Stop): [string, Alert] {
    const { trans, warning } = this.shared;
    const { before, after } = reasonOf(trans, stop.reason);
    const action = actionOf(this.shared, stop);
    if (stop.phase === "done") {
      return ["done", { type: "info", message: trans.__("Your server has stopped. %1", after), action }];
    }
    if (stop.phase === "begun") {
      return ["begun", { type: "warning", message: trans.__("%1 Your server is being stopped.", before) }];
    }
    const isLastCall = warning.secondsLeft <= LAST_CALL_SECONDS;
    const message = isLastCall
      ? trans.__("%1 Your server stops within a minute, at %2.", before, timeOfDay(stop.at))
      : trans.__(
          "%1 Your server stops at %2, and your notebooks lose their variables.",
          before,
          timeOfDay(stop.at),
        );
    // A page that has just loaded may learn only after the warning that it can offer the remedy.
    return [JSON.stringify([stop.reason, stop.at, isLastCall, action]), { type: "warning", message, action }];
  }

  private show({ type, message, action }: Alert): string {
    const run = ({ command, args }: NonNullable<Alert["action"]>, event: MouseEvent) => {
      event.preventDefault(); // It stays open until what it says is no longer so.
      void this.shared.app.commands.execute(command, args);
    };
    const actions: Notification.IAction[] = action
      ? [{ label: action.label, displayType: "accent", callback: (event) => run(action, event) }]
      : [];
    return Notification.emit(message, type, { autoClose: false, actions });
  }

  /** JupyterLab sets the title anew whenever another document gets the focus. */
  private setTitlePrefix(prefix: string): void {
    const { title } = document;
    const bare = title.startsWith(this.titlePrefix) ? title.slice(this.titlePrefix.length) : title;
    if (title !== prefix + bare) document.title = prefix + bare;
    this.titlePrefix = prefix;
  }
}

function aboutDocument(trans: TranslationBundle, { path, copy }: Unsaved, isRunning: boolean): Alert {
  const name = shortened(PathExt.basename(path), LONGEST_NAME);
  if (copy === null) {
    const message = trans.__(
      "%1 could not be saved or copied. Keep this tab open, or its changes are lost.",
      name,
    );
    return { type: "error", message };
  }
  const open = { label: trans.__("Open the copy"), command: "docmanager:open", args: { path: copy } };
  return {
    type: "warning",
    message: trans.__("%1 could not be saved. Your changes are in %2.", name, shortened(copy, LONGEST_PATH)),
    action: isRunning ? open : undefined,
  };
}
