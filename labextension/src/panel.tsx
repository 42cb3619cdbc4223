import { Button, HTMLSelect, launchIcon } from "@jupyterlab/ui-components";
import React from "react";

import { Command, useShared } from "./context";
import { DeviceCard } from "./device";
import { EXAMPLES } from "./examples";
import { MemoryHolders } from "./memory";
import { caveatsOf, NoGpu, Notices } from "./notices";
import { nearlyFull, type Sample } from "./sample";

const CHART_MINUTES = [1, 5, 15];
// More than this, unfolded, would push the list of notebooks out of a sidebar.
const MOST_OPEN_IN_SIDEBAR = 2;

export function Panel({ inSidebar }: { inSidebar: boolean }): React.JSX.Element {
  const { feed, trans } = useShared();
  const sample = feed.connection === "missing" ? null : feed.sample;
  return (
    <>
      <Header sample={sample} inSidebar={inSidebar} />
      <Notices />
      {!sample && feed.connection === "ok" && <p className="jp-Gpu-calm">{trans.__("Looking for GPUs…")}</p>}
      {sample?.state === "none" && <NoGpu sample={sample} />}
      {sample && sample.gpus.length > 0 && (
        <div className={feed.connection === "lost" ? "jp-Gpu-body jp-mod-stale" : "jp-Gpu-body"}>
          <Devices sample={sample} inSidebar={inSidebar} />
          <Section title={trans.__("Holding GPU memory")}>
            <MemoryHolders sample={sample} />
          </Section>
        </div>
      )}
      {sample && sample.state !== "none" && <Footer sample={sample} />}
    </>
  );
}

function Header({ sample, inSidebar }: { sample: Sample | null; inSidebar: boolean }): React.JSX.Element {
  const { app, trans } = useShared();
  const count = sample?.gpus.length ?? 0;
  const title = sample?.grant?.summary ?? (count ? trans._n("%1 GPU", "%1 GPUs", count) : trans.__("GPU"));
  const openLabel = trans.__("Open in the main area");
  return (
    <div className="jp-Gpu-header">
      <h2 title={sample?.grant ? trans.__("What the hub granted to this server") : undefined}>{title}</h2>
      {sample?.simulated && <span className="jp-Gpu-badge">{trans.__("Simulated")}</span>}
      {inSidebar && count > 0 && app.commands.hasCommand(Command.openInMainArea) && (
        <Button
          minimal
          className="jp-Gpu-action"
          title={openLabel}
          aria-label={openLabel}
          onClick={() => void app.commands.execute(Command.openInMainArea)}
        >
          <launchIcon.react tag="span" />
        </Button>
      )}
    </div>
  );
}

function Section(
  props: React.PropsWithChildren<{ title: string; control?: React.ReactNode }>,
): React.JSX.Element {
  return (
    <section aria-label={props.title}>
      <div className="jp-Gpu-sectionTitle">
        <h3>{props.title}</h3>
        {props.control}
      </div>
      {props.children}
    </section>
  );
}

function Devices({ sample, inSidebar }: { sample: Sample; inSidebar: boolean }): React.JSX.Element {
  const shared = useShared();
  const { preferences, trans } = shared;
  const full = nearlyFull(sample, preferences.values.memoryWarningPercent);
  const timeSpan = (
    <HTMLSelect
      aria-label={trans.__("Time span of the charts")}
      value={preferences.values.chartMinutes}
      onChange={(event) => void preferences.set("chartMinutes", Number(event.target.value))}
      options={CHART_MINUTES.map((value) => ({
        value,
        label: trans._n("Last minute", "Last %1 minutes", value),
      }))}
    />
  );
  return (
    <Section title={trans.__("Usage")} control={timeSpan}>
      {caveatsOf(shared, sample).map((caveat) => (
        <p key={caveat} className="jp-Gpu-note">
          {caveat}
        </p>
      ))}
      <div className="jp-Gpu-devices">
        {sample.gpus.map((device) => (
          <DeviceCard
            key={device.id}
            device={device}
            isFull={full.includes(device)}
            startsOpen={!inSidebar || sample.gpus.length <= MOST_OPEN_IN_SIDEBAR}
          />
        ))}
      </div>
    </Section>
  );
}

function Footer({ sample }: { sample: Sample }): React.JSX.Element {
  const { app, trans } = useShared();
  const versions = [
    sample.driver_version && trans.__("Driver %1", sample.driver_version),
    sample.cuda_version && trans.__("CUDA up to %1", sample.cuda_version),
  ].filter(Boolean);
  return (
    <Section title={trans.__("Test the GPU")}>
      <div className="jp-Gpu-examples">
        {Object.entries(EXAMPLES).map(([example, framework]) => (
          <button
            key={example}
            className="jp-Gpu-link"
            title={trans.__("Copy the example into your folder, and open it")}
            onClick={() => void app.commands.execute(Command.openExample, { example })}
          >
            {trans.__("%1 notebook", framework)}
          </button>
        ))}
      </div>
      {versions.length > 0 && <p className="jp-Gpu-note">{versions.join(" · ")}</p>}
    </Section>
  );
}
