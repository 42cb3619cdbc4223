import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { IThemeManager } from "@jupyterlab/apputils";
import type { TranslationBundle } from "@jupyterlab/translation";
import { createContext, useContext } from "react";

import type { Change } from "./change";
import type { Documents } from "./documents";
import type { Feed } from "./feed";
import type { Preferences } from "./preferences";
import type { StopWarning } from "./warning";

/** What every view shares. */
export interface Shared {
  app: JupyterFrontEnd;
  change: Change;
  documents: Documents;
  feed: Feed;
  preferences: Preferences;
  themes: IThemeManager | null;
  trans: TranslationBundle;
  warning: StopWarning;
}

export const SharedContext = createContext<Shared | null>(null);

export function useShared(): Shared {
  const shared = useContext(SharedContext);
  if (!shared) throw new Error("A GPU view was rendered outside its widget.");
  return shared;
}

export const Command = {
  show: "gpu-spawner:show",
  openInMainArea: "gpu-spawner:open-in-main-area",
  keep: "gpu-spawner:keep",
  refresh: "gpu-spawner:refresh",
  openExample: "gpu-spawner:open-example",
  toggleStatus: "gpu-spawner:toggle-status",
  get: "gpu-spawner:get",
  change: "gpu-spawner:change",
  giveBack: "gpu-spawner:give-back",
  take: "gpu-spawner:take",
  leaveLine: "gpu-spawner:leave-line",
  extend: "gpu-spawner:extend",
  extendFor: "gpu-spawner:extend-for",
  release: "gpu-spawner:release",
  callOff: "gpu-spawner:call-off-release",
} as const;
