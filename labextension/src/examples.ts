import { showErrorMessage } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { Contents } from "@jupyterlab/services";

import { get, hasStatus } from "./api";
import type { Shared } from "./context";

export const EXAMPLES: Record<string, string> = { pytorch: "PyTorch", tensorflow: "TensorFlow" };

/** Copies an example notebook into `folder` and opens the copy. */
export async function openExample({ app, trans }: Shared, example: string, folder: string): Promise<void> {
  const { contents, serverSettings } = app.serviceManager;
  try {
    const content = await get<unknown>(serverSettings, `notebooks/${example}`);
    // Saving under a name would replace a file of that name, whereas the server refuses to rename onto one.
    const draft = await contents.newUntitled({ path: folder, type: "notebook" });
    await contents.save(draft.path, { type: "notebook", format: "json", content });
    const path = await renameToFreeName(contents, draft.path, `gpu-${example}`);
    await app.commands.execute("docmanager:open", { path });
  } catch (error) {
    await showErrorMessage(trans.__("The example could not be opened"), error as Error);
  }
}

async function renameToFreeName(contents: Contents.IManager, path: string, stem: string): Promise<string> {
  // With its slash, or at the top of another drive, its colon.
  const folder = path.slice(0, -PathExt.basename(contents.localPath(path)).length);
  for (let number = 1; ; number++) {
    const name = number === 1 ? `${stem}.ipynb` : `${stem}-${number}.ipynb`;
    try {
      const renamed = await contents.rename(path, folder + name);
      return renamed.path;
    } catch (error) {
      if (!hasStatus(error, 409)) throw error;
    }
  }
}
