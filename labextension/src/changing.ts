import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";

import { post, remove } from "./api";
import type { Standing } from "./change";
import { Command, type Shared } from "./context";
import { extend, extendFor } from "./extending";
import type { Leaving } from "./leaving";
import { reasonOf } from "./reasons";

interface Action {
  label: string;
  when: (standing: Standing) => boolean;
  execute: () => Promise<void>;
}

/** Adds the commands that get, change, extend and give back a GPU. Each is visible only where it applies. */
export function addChangeCommands(shared: Shared, leaving: Leaving): string[] {
  const { app, change, trans, warning } = shared;
  const server = app.serviceManager.serverSettings;
  const canExtend = () =>
    warning.end !== null && reasonOf(trans, warning.end.reason).remedy?.command === Command.extend;
  const actions: Record<string, Action> = {
    [Command.get]: {
      label: trans.__("Get a GPU"),
      when: ({ has_gpu, state }) => !has_gpu && state !== "held",
      execute: () => leaving.go(),
    },
    [Command.change]: {
      label: trans.__("Change GPU"),
      when: ({ has_gpu, state }) => has_gpu && state !== "held",
      execute: () => leaving.go(),
    },
    [Command.giveBack]: {
      label: trans.__("Give Back the GPU"),
      when: ({ has_gpu }) => has_gpu,
      execute: () => leaving.go({ gpu_count: "0" }),
    },
    [Command.take]: {
      label: trans.__("Restart with the GPU That Is Ready"),
      when: ({ state }) => state === "held",
      execute: () => leaving.go(),
    },
    [Command.leaveLine]: {
      label: trans.__("Leave the Line for a GPU"),
      when: ({ state }) => state === "waiting" || state === "held",
      execute: () => remove(server, "change"),
    },
    [Command.extend]: {
      label: trans.__("Extend the Time with This GPU"),
      // Any earlier, the usual duration may well end before the time that is left.
      when: () => canExtend() && warning.stop !== null,
      execute: () => extend(shared),
    },
    [Command.extendFor]: {
      label: trans.__("Choose How Long to Keep This GPU…"),
      when: canExtend,
      execute: () => extendFor(shared),
    },
    [Command.release]: {
      label: trans.__("Give the GPU Back When This Finishes"),
      when: ({ has_gpu, release }) => has_gpu && release?.is_on === false,
      execute: async () => {
        if (await confirmRelease(shared)) await post(server, "release");
      },
    },
    [Command.callOff]: {
      label: trans.__("Keep the GPU When This Finishes"),
      when: ({ release }) => release?.is_on === true,
      execute: () => remove(server, "release"),
    },
  };
  for (const [command, { label, when, execute }] of Object.entries(actions)) {
    const applies = () => {
      const { standing } = change;
      const isRunning = (warning.stop?.phase ?? "announced") === "announced";
      return isRunning && standing !== null && standing.state !== "switching" && when(standing);
    };
    app.commands.addCommand(command, {
      label,
      isEnabled: applies,
      isVisible: applies,
      execute: () => (applies() ? execute().catch((error: unknown) => tellOf(shared, error)) : undefined),
    });
  }
  return Object.keys(actions);
}

async function confirmRelease({ trans }: Shared): Promise<boolean> {
  const { button } = await showDialog({
    title: trans.__("Give the GPU back when this finishes?"),
    body: trans.__(
      "Once nothing has run for a minute, open documents are saved and your server stops. Your notebooks lose their variables, so have your code save its results. You can close the browser: output that no tab has saved is kept in a file beside its notebook.",
    ),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: trans.__("Give it back then") })],
  });
  return button.accept;
}

function tellOf({ trans }: Shared, error: unknown): void {
  const reason = error instanceof Error ? error.message : String(error);
  Notification.error(trans.__("That did not work. %1", reason), { autoClose: 10_000 });
}
