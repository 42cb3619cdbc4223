import { Dialog, showDialog, showErrorMessage } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { Session } from "@jupyterlab/services";

import type { Shared } from "./context";

/** The notebooks and consoles that use a kernel, notebooks first. */
export function sessionsOf({ app }: Shared, kernelId: string): Session.IModel[] {
  return [...app.serviceManager.sessions.running()]
    .filter((session) => session.kernel?.id === kernelId)
    .sort((a, b) => Number(b.type === "notebook") - Number(a.type === "notebook"));
}

export function kernelName(shared: Shared, kernelId: string): string {
  const names = sessionsOf(shared, kernelId).map((session) => session.name || PathExt.basename(session.path));
  return [...new Set(names)].join(", ") || shared.trans.__("Kernel %1", kernelId.slice(0, 8));
}

/** Asks first. */
export async function shutDown(shared: Shared, kernelId: string): Promise<void> {
  const { app, trans } = shared;
  const { button } = await showDialog({
    title: trans.__("Shut down this kernel?"),
    body: trans.__(
      "%1 will stop running and lose its variables. Its GPU memory will be freed.",
      kernelName(shared, kernelId),
    ),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: trans.__("Shut Down") })],
    defaultButton: 0,
  });
  if (!button.accept) return;
  const { kernels, sessions } = app.serviceManager;
  // Ending the session tells an open notebook that its kernel was shut down, and did not die.
  const session = sessionsOf(shared, kernelId).at(0);
  try {
    await (session ? sessions.shutdown(session.id) : kernels.shutdown(kernelId));
  } catch (error) {
    await showErrorMessage(trans.__("The kernel could not be shut down"), error as Error);
  }
}
