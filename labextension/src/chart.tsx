import React, { useEffect, useRef, useState } from "react";
import type uPlot from "uplot";

import { useShared } from "./context";
import type { Series } from "./history";

const SHORTEST_SPAN_SECONDS = 60;

interface Props {
  label: string;
  time: number[];
  values: Series;
  /** The top of the scale, unless a value is higher. */
  top: number;
  /** The index under the pointer, or null when it leaves. */
  onPoint: (index: number | null) => void;
}

function options(element: HTMLElement, onPoint: Props["onPoint"]): uPlot.Options {
  // A canvas knows no CSS variables, so each drawing asks what the theme made of them.
  const color = () => getComputedStyle(element).color;
  const fill = () => color().replace(/^rgb\((.*)\)$/, "rgba($1, 0.18)");
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [2, 0, 1, 0],
    legend: { show: false },
    axes: [{ show: false }, { show: false }],
    scales: { x: { time: false }, y: { auto: false } },
    cursor: { y: false, points: { show: false }, drag: { x: false }, bind: { dblclick: () => null } },
    series: [{}, { stroke: color, fill, width: 1.5, points: { show: false } }],
    hooks: { setCursor: [(plot) => onPoint(plot.cursor.idx ?? null)] },
  };
}

export function Chart({ label, time, values, top, onPoint }: Props): React.JSX.Element {
  const { preferences, themes } = useShared();
  const seconds = preferences.values.chartMinutes * 60;
  const theme = themes?.theme;
  const box = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<uPlot | null>(null);

  useEffect(() => {
    const element = box.current;
    if (!element) return;
    let made: uPlot | undefined;
    let isGone = false;
    const observer = new ResizeObserver(() => {
      if (element.clientWidth) made?.setSize({ width: element.clientWidth, height: element.clientHeight });
    });
    // Half of our code is uPlot, which those who never open a chart need not load.
    void import("uplot").then(({ default: Plot }) => {
      if (isGone) return;
      made = new Plot(options(element, onPoint), [[], []], element);
      observer.observe(element);
      setPlot(made);
    });
    return () => {
      isGone = true;
      observer.disconnect();
      made?.destroy();
    };
  }, [onPoint]);

  useEffect(() => {
    const now = time.at(-1);
    if (!plot || now === undefined) return;
    plot.batch(() => {
      plot.setData([time, values], false);
      // A server that has just started fills the chart with what it has, or nothing would seem to move.
      const span = Math.min(seconds, Math.max(now - time[0], SHORTEST_SPAN_SECONDS));
      plot.setScale("x", { min: now - span, max: now });
      plot.setScale("y", { min: 0, max: Math.max(top, ...values.map((value) => value ?? 0)) });
    });
  }, [plot, time, values, top, seconds, theme]);

  return <div className="jp-Gpu-chart" ref={box} role="img" aria-label={label} />;
}
