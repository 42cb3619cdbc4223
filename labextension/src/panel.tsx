import { Button, HTMLSelect, launchIcon } from "@jupyterlab/ui-components";
import React, { useState } from "react";

import { Command, useShared } from "./context";
import { Countdown } from "./countdown";
import { DeviceCard, SensorCard } from "./device";
import { EXAMPLES } from "./examples";
import { MemoryHolders } from "./memory";
import { caveatsOf, NoGpu, Notices } from "./notices";
import { Offers } from "./offers";
import { type Device, nearlyFull, type Sample } from "./sample";
import { TimeLeft } from "./time-left";

const CHART_MINUTES = [1, 5, 15];
// More than this, unfolded, would push the list of notebooks out of a sidebar.
const MOST_OPEN_IN_SIDEBAR = 2;

export function Panel({ inSidebar }: { inSidebar: boolean }): React.JSX.Element {
  const { feed, trans, warning } = useShared();
  const isStopped = warning.stop?.phase === "done";
  const sample = feed.connection === "missing" || isStopped ? null : feed.sample;
  return (
    <>
      <Header sample={sample} inSidebar={inSidebar} />
      <Countdown />
      <TimeLeft />
      {!isStopped && <Notices />}
      {!feed.sample && feed.connection === "ok" && (
        <p className="jp-Gpu-calm">{trans.__("Looking for GPUs…")}</p>
      )}
      {sample?.state === "none" && <NoGpu sample={sample} />}
      <Offers />
      {sample && sample.gpus.length > 0 && <Body sample={sample} inSidebar={inSidebar} />}
      {sample && sample.state !== "none" && <Footer sample={sample} />}
    </>
  );
}

function Body({ sample, inSidebar }: { sample: Sample; inSidebar: boolean }): React.JSX.Element {
  const { feed, trans } = useShared();
  const [choices, setChoices] = useState<Record<string, boolean | undefined>>({});
  const { gpus } = sample;
  const unfolded = gpus.filter(
    ({ id }) => choices[id] ?? (!inSidebar || gpus.length <= MOST_OPEN_IN_SIDEBAR),
  );
  const readable = unfolded.filter((device) => device.reason === null);
  const toggle = (device: Device) => setChoices({ ...choices, [device.id]: !unfolded.includes(device) });
  return (
    <div className={feed.connection === "lost" ? "jp-Gpu-body jp-mod-stale" : "jp-Gpu-body"}>
      <Devices sample={sample} unfolded={unfolded} onToggle={toggle} />
      <Section title={trans.__("Holding GPU memory")}>
        <MemoryHolders sample={sample} />
      </Section>
      {readable.length > 0 && (
        <Section title={trans.__("Temperature, power, clocks")}>
          <div className="jp-Gpu-devices">
            {readable.map((device) => (
              <SensorCard key={device.id} device={device} isNamed={gpus.length > 1} />
            ))}
          </div>
        </Section>
      )}
    </div>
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

interface DevicesProps {
  sample: Sample;
  unfolded: Device[];
  onToggle: (device: Device) => void;
}

function Devices({ sample, unfolded, onToggle }: DevicesProps): React.JSX.Element {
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
            isOpen={unfolded.includes(device)}
            onToggle={() => onToggle(device)}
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
