import { Notification } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { IStateDB } from "@jupyterlab/statedb";

import { hubPage } from "./api";
import type { Shared } from "./context";
import { shortened } from "./wording";

// JupyterLab cuts a notification off after 140 characters.
const LONGEST_NAME = 36;

/** Where JupyterLab keeps which tabs are open. */
interface Layout {
  state: IStateDB;
  workspace: string;
}

/** Takes the user to the hub's page on which a GPU is changed, with nothing left unsaved. */
export class Leaving {
  /** To this browser's other tabs of the same server. */
  private channel: BroadcastChannel;
  private hasAnotherLeft = false;

  constructor(
    private shared: Shared,
    private layout: Layout | null,
  ) {
    const { app, documents, warning } = shared;
    this.channel = new BroadcastChannel(`gpu-spawner:leaving:${app.serviceManager.serverSettings.baseUrl}`);
    this.channel.onmessage = ({ data }: MessageEvent<"leaving" | "arrived">) => {
      if (data === "leaving") {
        this.hasAnotherLeft = true;
        void documents.save();
      } else if (this.hasAnotherLeft && !warning.isConnected) {
        // The tab that arrived has logged the browser in to the new server, so another try will succeed.
        warning.setListening(false);
        warning.setListening(true);
      }
    };
    this.channel.postMessage("arrived");
    // Such a tab has seen its server go, and JupyterLab keeps saying that it is unavailable.
    warning.replaced.connect(() => {
      if (this.hasAnotherLeft && documents.areSaved) window.location.reload();
    });
  }

  async go(request: Record<string, string> = {}): Promise<void> {
    const { change, documents, trans } = this.shared;
    const { standing } = change;
    if (!standing) return;
    await documents.save();
    const { unsaved } = documents;
    if (unsaved.length > 0) {
      const message = trans.__(
        "Your GPU was not changed, because %1 is not saved. Save or close it, and try again.",
        shortened(PathExt.basename(unsaved[0].path), LONGEST_NAME),
      );
      Notification.error(message, { autoClose: false });
      return;
    }
    this.channel.postMessage("leaving");
    await this.saveLayout().catch((error: unknown) => console.warn("The layout could not be saved.", error));
    const query = new URLSearchParams({
      user: standing.user,
      server: standing.server,
      next: here(),
      ...request,
    });
    window.location.assign(`${hubPage("gpu/change")}?${query.toString()}`);
  }

  /** JupyterLab does so only a while after the last change. */
  private async saveLayout(): Promise<void> {
    if (!this.layout) return;
    const { state, workspace: id } = this.layout;
    await this.shared.app.serviceManager.workspaces.save(id, {
      data: await state.toJSON(),
      metadata: { id },
    });
  }
}

/** Without a token, which ends with this server and is not for the hub's log. */
function here(): string {
  const url = new URL(window.location.href);
  if (url.searchParams.has("token")) url.searchParams.delete("token");
  return url.pathname + url.search;
}
