import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, Notification } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";

import { post } from "./api";
import type { Shared } from "./context";

const EVENT = "urn:gpu-spawner:idle";
const LAST_CALL_SECONDS = 60;
const LAST_SAVE_SECONDS = 5;

interface Document {
  context?: { model: { dirty: boolean; readOnly: boolean }; save(): Promise<void> };
}

function saveDocuments(app: JupyterFrontEnd): void {
  const contexts = new Set([...app.shell.widgets("main")].map((widget) => (widget as Document).context));
  for (const context of contexts) {
    // A document reports its own failure to save.
    if (context?.model.dirty && !context.model.readOnly) context.save().catch(() => undefined);
  }
}

/** Counts down to the hub's stopping of an idle server, and saves what is open. */
export class IdleWarning {
  private stopAt: number | null = null;
  private timer = 0;
  private dialog: Dialog<unknown> | null = null;
  private clock: HTMLElement | null = null;
  /** The seconds that were left when the dialog was dismissed. It comes back once, for the last call. */
  private dismissedWith: number | null = null;

  constructor(private readonly shared: Shared) {
    shared.app.serviceManager.events.stream.connect((_, event) => {
      if (event.schema_id === EVENT) this.hear(typeof event.stop_in === "number" ? event.stop_in : null);
    });
  }

  async keep(): Promise<void> {
    try {
      await post(this.shared.app.serviceManager.serverSettings, "keep");
      this.hear(null);
    } catch {
      const message = this.shared.trans.__("The hub could not be asked to keep your GPU.");
      Notification.error(message, { autoClose: 10_000 });
    }
  }

  private hear(seconds: number | null): void {
    window.clearInterval(this.timer);
    if (seconds === null) {
      this.stopAt = this.dismissedWith = null;
      this.dialog?.dispose();
      return;
    }
    this.stopAt = Date.now() + 1000 * seconds;
    // Here, and not only on the timer, which a browser slows down in a hidden tab.
    saveDocuments(this.shared.app);
    this.timer = window.setInterval(() => this.tick(), 1000);
    this.tick();
  }

  private tick(): void {
    const { app, trans } = this.shared;
    const left = Math.max(0, Math.round(((this.stopAt ?? 0) - Date.now()) / 1000));
    if (left > 0 && left <= LAST_SAVE_SECONDS) saveDocuments(app);
    const isLastCall = left <= LAST_CALL_SECONDS && (this.dismissedWith ?? 0) > LAST_CALL_SECONDS;
    if (!this.dialog && (this.dismissedWith === null || isLastCall)) void this.show();
    if (!this.clock) return;
    const time = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
    this.clock.textContent = left
      ? trans.__("Your server stops in %1.", time)
      : trans.__("Your server is being stopped.");
  }

  private async show(): Promise<void> {
    const { trans } = this.shared;
    const body = new Widget();
    this.clock = body.node.appendChild(document.createElement("p"));
    this.clock.className = "jp-Gpu-countdown";
    this.clock.setAttribute("role", "timer");
    body.node.appendChild(document.createElement("p")).textContent = trans.__(
      "The hub gives idle GPUs to others. Open documents are being saved; your notebooks' variables would be lost.",
    );
    this.dialog = new Dialog({
      title: trans.__("Your GPU is idle"),
      body,
      buttons: [
        Dialog.cancelButton({ label: trans.__("Dismiss") }),
        Dialog.okButton({ label: trans.__("Keep my GPU") }),
      ],
    });
    // Disposing of a dialog rejects its promise.
    const answer = await this.dialog.launch().catch(() => null);
    if (answer?.button.accept) await this.keep();
    else if (answer && this.stopAt !== null) this.dismissedWith = (this.stopAt - Date.now()) / 1000;
    this.dialog = this.clock = null;
  }
}
