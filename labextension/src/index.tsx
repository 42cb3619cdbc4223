import {
  ILabShell,
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, IThemeManager, IWindowResolver, WidgetTracker } from "@jupyterlab/apputils";
import { PageConfig } from "@jupyterlab/coreutils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { IStateDB } from "@jupyterlab/statedb";
import { IStatusBar } from "@jupyterlab/statusbar";
import { ITranslator, nullTranslator } from "@jupyterlab/translation";
import React from "react";

import { Alerts } from "./alerts";
import { Change } from "./change";
import { addChangeCommands } from "./changing";
import { Command, type Shared } from "./context";
import { CountdownStatus } from "./countdown";
import { notifyOfTurns } from "./desktop";
import { Documents } from "./documents";
import { EXAMPLES, openExample } from "./examples";
import { Feed } from "./feed";
import { gpuIcon } from "./icon";
import { keep, keepWhileTyping } from "./keeping";
import { followRenames } from "./kernels";
import { Leaving } from "./leaving";
import { OffersStatus } from "./offers";
import { Panel } from "./panel";
import { Preferences } from "./preferences";
import { Status } from "./status";
import { TimeLeftStatus } from "./time-left";
import { View } from "./view";
import { StopWarning } from "./warning";

const PLUGIN_ID = "gpu-spawner:plugin";
const LAST_SAVE_SECONDS = 5;

function makePanel(shared: Shared, id: string, inSidebar: boolean): View {
  const panel = new View(shared, "live", () => <Panel inSidebar={inSidebar} />);
  panel.id = id;
  panel.addClass("jp-Gpu");
  panel.title.icon = gpuIcon;
  panel.title.caption = shared.trans.__("GPU");
  panel.node.tabIndex = -1;
  panel.node.setAttribute("role", "region");
  panel.node.setAttribute("aria-label", shared.trans.__("GPU panel"));
  return panel;
}

function addSidebar(shared: Shared, restorer: ILayoutRestorer | null): void {
  const { app, trans } = shared;
  const panel = makePanel(shared, "gpu-spawner-sidebar", true);
  app.shell.add(panel, "right", { rank: 200, type: "GPU" });
  restorer?.add(panel, panel.id);
  app.commands.addCommand(Command.show, {
    label: trans.__("Show the GPU Panel"),
    execute: () => {
      app.shell.activateById(panel.id);
      panel.activate();
    },
  });
}

function addMainArea(shared: Shared, restorer: ILayoutRestorer | null): void {
  const { app, trans } = shared;
  const tracker = new WidgetTracker<View>({ namespace: "gpu-spawner" });
  app.commands.addCommand(Command.openInMainArea, {
    label: trans.__("Open the GPU Panel in the Main Area"),
    execute: async () => {
      let panel = tracker.find(() => true);
      if (!panel) {
        panel = makePanel(shared, "gpu-spawner-main", false);
        panel.addClass("jp-mod-wide");
        panel.title.label = trans.__("GPU");
        panel.title.closable = true;
        app.shell.add(panel, "main");
        await tracker.add(panel);
      }
      app.shell.activateById(panel.id);
    },
  });
  void restorer?.restore(tracker, { command: Command.openInMainArea, name: () => "main" });
}

function addStatus(shared: Shared, statusBar: IStatusBar): void {
  const { app, change, preferences, trans, warning } = shared;
  // An item of its own, which a user who has hidden the figures still sees.
  statusBar.registerStatusItem("gpu-spawner:countdown", {
    item: new View(shared, null, () => <CountdownStatus />),
    align: "left",
    rank: 2.5,
    isActive: () => warning.stop !== null,
    activeStateChanged: warning.changed,
  });
  statusBar.registerStatusItem(PLUGIN_ID, {
    item: new View(shared, "occasional", () => <Status />),
    align: "left",
    rank: 3,
    isActive: () => preferences.values.showInStatusBar,
    activeStateChanged: preferences.changed,
  });
  statusBar.registerStatusItem("gpu-spawner:time-left", {
    item: new View(shared, null, () => <TimeLeftStatus />),
    align: "left",
    rank: 3.25,
    isActive: () => warning.end !== null,
    activeStateChanged: warning.changed,
  });
  statusBar.registerStatusItem("gpu-spawner:offers", {
    item: new View(shared, null, () => <OffersStatus />),
    align: "left",
    rank: 3.5,
    isActive: () => change.standing !== null,
    activeStateChanged: change.changed,
  });
  app.commands.addCommand(Command.toggleStatus, {
    label: trans.__("Show the GPU in the Status Bar"),
    isToggled: () => preferences.values.showInStatusBar,
    execute: () => preferences.set("showInStatusBar", !preferences.values.showInStatusBar),
  });
}

function followServer(shared: Shared): void {
  const { change, documents, feed, warning } = shared;
  new Alerts(shared);
  notifyOfTurns(shared);
  keepWhileTyping(shared);
  // With each message, and not only by the clock, which a browser slows down in a hidden tab.
  warning.heard.connect(() => void documents.save());
  warning.changed.connect(() => {
    const left = warning.stop?.phase === "announced" ? warning.secondsLeft : 0;
    if (left > 0 && left <= LAST_SAVE_SECONDS) void documents.save();
  });
  warning.replaced.connect(() => feed.forget());
  const listen = () => {
    const hasExtension = feed.connection !== "missing";
    warning.setListening(hasExtension);
    change.setListening(hasExtension && PageConfig.getOption("hubPrefix") !== "");
  };
  feed.changed.connect(listen);
  listen();
}

function addCommands(shared: Shared, browser: IDefaultFileBrowser | null): void {
  const { app, feed, trans } = shared;
  app.commands.addCommand(Command.refresh, {
    label: trans.__("Look for GPUs Again"),
    execute: () => feed.refresh(),
  });
  app.commands.addCommand(Command.keep, { label: trans.__("Keep My GPU"), execute: () => keep(shared) });
  const exampleOf = ({ example }: { example?: unknown }) =>
    typeof example === "string" ? example : "pytorch";
  app.commands.addCommand(Command.openExample, {
    label: (args) => trans.__("Test the GPU with %1", EXAMPLES[exampleOf(args)]),
    describedBy: { args: { type: "object", properties: { example: { enum: Object.keys(EXAMPLES) } } } },
    execute: (args) => openExample(shared, exampleOf(args), browser?.model.path ?? ""),
  });
}

function fillPalette({ app, trans }: Shared, palette: ICommandPalette, changeCommands: string[]): void {
  const category = trans.__("GPU");
  for (const command of [
    Command.show,
    Command.openInMainArea,
    Command.refresh,
    Command.keep,
    Command.toggleStatus,
    ...changeCommands,
  ]) {
    if (app.commands.hasCommand(command)) palette.addItem({ command, category });
  }
  for (const example of Object.keys(EXAMPLES)) {
    palette.addItem({ command: Command.openExample, category, args: { example } });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: "Shows this server's GPUs, and which notebooks hold their memory.",
  autoStart: true,
  optional: [
    ITranslator,
    ISettingRegistry,
    IThemeManager,
    ILabShell,
    ILayoutRestorer,
    IStatusBar,
    ICommandPalette,
    IDefaultFileBrowser,
    IStateDB,
    IWindowResolver,
  ],
  activate: (
    app: JupyterFrontEnd,
    translator: ITranslator | null,
    registry: ISettingRegistry | null,
    themes: IThemeManager | null,
    labShell: ILabShell | null,
    restorer: ILayoutRestorer | null,
    statusBar: IStatusBar | null,
    palette: ICommandPalette | null,
    browser: IDefaultFileBrowser | null,
    state: IStateDB | null,
    resolver: IWindowResolver | null,
  ) => {
    const shared: Shared = {
      app,
      change: new Change(app.serviceManager.serverSettings),
      documents: new Documents(app),
      feed: new Feed(app.serviceManager.serverSettings),
      preferences: new Preferences(),
      themes,
      trans: (translator ?? nullTranslator).load("gpu_spawner"),
      warning: new StopWarning(app.serviceManager.serverSettings),
    };
    registry?.load(PLUGIN_ID).then(
      (settings) => shared.preferences.follow(settings),
      (error: unknown) => console.error("The GPU panel's settings could not be loaded.", error),
    );
    addCommands(shared, browser);
    // Jupyter Notebook keeps no layout.
    const layout = labShell && state && resolver && { state, workspace: resolver.name };
    const changeCommands = addChangeCommands(shared, new Leaving(shared, layout));
    addSidebar(shared, restorer);
    followRenames(shared);
    // JupyterLab would not show a notification that came before it is ready.
    void app.restored.then(() => followServer(shared));
    // Jupyter Notebook's main area holds its one document and nothing else.
    if (labShell) addMainArea(shared, restorer);
    if (statusBar) addStatus(shared, statusBar);
    if (palette) fillPalette(shared, palette, changeCommands);
  },
};

export default plugin;
