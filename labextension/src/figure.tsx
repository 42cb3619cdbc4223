import type { TranslationBundle } from "@jupyterlab/translation";
import React, { useState } from "react";

import { Chart } from "./chart";
import { useShared } from "./context";
import type { SeriesKey } from "./history";
import type { FigureName } from "./preferences";
import type { Device } from "./sample";
import { bytesOf, percent } from "./wording";

/** One of a device's measurements that has a history. */
export interface Figure {
  name: FigureName;
  key: SeriesKey;
  label: string;
  /** What counts as full, if that is known. */
  top: number | null;
  format: (value: number) => string;
}

export function figuresOf(trans: TranslationBundle, device: Device): Figure[] {
  const limit = device.power_limit_watts;
  return [
    {
      name: "utilization",
      key: "utilization_percent",
      label: trans.__("Utilization"),
      top: 100,
      format: percent,
    },
    {
      name: "memory",
      key: "memory_used_bytes",
      label: trans.__("Memory"),
      top: device.memory_total_bytes,
      format: (used) => bytesOf(trans, used, device.memory_total_bytes),
    },
    {
      name: "temperature",
      key: "temperature_celsius",
      label: trans.__("Temperature"),
      top: 100,
      format: (degrees) => trans.__("%1 °C", degrees),
    },
    {
      name: "power",
      key: "power_watts",
      label: trans.__("Power"),
      top: limit,
      format: (watts) =>
        limit === null
          ? trans.__("%1 W", Math.round(watts))
          : trans.__("%1 / %2 W", Math.round(watts), Math.round(limit)),
    },
  ];
}

export function Row({ label, value }: { label: string; value: string | null }): React.JSX.Element {
  const { trans } = useShared();
  return (
    <div className="jp-Gpu-row">
      <span>{label}</span>{" "}
      <span className={value === null ? "jp-Gpu-quiet" : "jp-Gpu-value"}>
        {value ?? trans.__("not available")}
      </span>
    </div>
  );
}

interface Props {
  device: Device;
  figure: Figure;
}

/** The figure with its chart. Under the pointer, it gives the value of that moment. */
export function ChartedFigure({ device, figure }: Props): React.JSX.Element {
  const { feed, preferences, trans } = useShared();
  const [point, setPoint] = useState<number | null>(null);
  const { charts, chartMinutes } = preferences.values;
  const { time, gpus } = feed.history;
  const values = gpus[device.id]?.[figure.key];
  const hasChart = values && charts.includes(figure.name) && values.some((value) => value !== null);

  const isPointedAt = hasChart && point !== null && point < time.length;
  const value = isPointedAt ? values[point] : device[figure.key];
  const label = isPointedAt
    ? trans.__("At %1", new Date(time[point] * 1000).toLocaleTimeString())
    : figure.label;
  return (
    <div className="jp-Gpu-figure" data-figure={figure.name}>
      <Row label={label} value={value === null ? null : figure.format(value)} />
      {hasChart && (
        <Chart
          label={trans._n(
            "%2 over the last minute",
            "%2 over the last %1 minutes",
            chartMinutes,
            figure.label,
          )}
          time={time}
          values={values}
          top={figure.top ?? 1}
          onPoint={setPoint}
        />
      )}
    </div>
  );
}

/** The figure as a bar, for a device that is folded away. */
export function MeteredFigure({ device, figure }: Props): React.JSX.Element {
  const { trans } = useShared();
  const value = device[figure.key];
  const share = value !== null && figure.top ? Math.min(value / figure.top, 1) : 0;
  return (
    <div className="jp-Gpu-figure" data-figure={figure.name} title={figure.label}>
      <span className="jp-Gpu-spoken">{figure.label} </span>
      {value === null ? (
        <span className="jp-Gpu-quiet">{trans.__("not available")}</span>
      ) : (
        figure.format(value)
      )}
      {value !== null && (
        <div className="jp-Gpu-meter">
          <div style={{ width: `${share * 100}%` }} />
        </div>
      )}
    </div>
  );
}
