import type { TranslationBundle } from "@jupyterlab/translation";
import { caretDownIcon, caretRightIcon } from "@jupyterlab/ui-components";
import React, { useState } from "react";

import { useShared } from "./context";
import { ChartedFigure, figuresOf, MeteredFigure, Row } from "./figure";
import type { Device } from "./sample";
import { places, throttling } from "./wording";

interface Props {
  device: Device;
  isFull: boolean;
  startsOpen: boolean;
}

function clock(trans: TranslationBundle, now: number | null, most: number | null): string | null {
  if (now === null) return null;
  return most === null ? trans.__("%1 MHz", now) : trans.__("%1 / %2 MHz", now, most);
}

export function DeviceCard({ device, isFull, startsOpen }: Props): React.JSX.Element {
  const { trans } = useShared();
  const [choice, setChoice] = useState<boolean | null>(null);
  const isOpen = choice ?? startsOpen;
  const place = places(trans, [device]);
  const name = device.name ?? trans.__("Unknown model");
  const Caret = (isOpen ? caretDownIcon : caretRightIcon).react;
  return (
    <div className={`jp-Gpu-device ${isFull ? "jp-mod-full" : ""}`} role="group" aria-label={place}>
      <button
        className="jp-Gpu-deviceTitle"
        aria-expanded={isOpen}
        title={name}
        onClick={() => setChoice(!isOpen)}
      >
        <Caret tag="span" />
        <b>{place}</b> <span>{name.replace(/^NVIDIA /, "")}</span>
      </button>
      {device.reason !== null ? (
        <p className="jp-Gpu-note jp-mod-error">{trans.__("This GPU cannot be read.")}</p>
      ) : isOpen ? (
        <Details device={device} />
      ) : (
        <div className="jp-Gpu-meters">
          {figuresOf(trans, device)
            .slice(0, 2)
            .map((figure) => (
              <MeteredFigure key={figure.name} device={device} figure={figure} />
            ))}
        </div>
      )}
      {!!device.throttle_reasons?.length && (
        <p className="jp-Gpu-note">{throttling(trans, device.throttle_reasons)}</p>
      )}
    </div>
  );
}

function Details({ device }: { device: Device }): React.JSX.Element {
  const { trans } = useShared();
  return (
    <>
      {figuresOf(trans, device).map((figure) => (
        <ChartedFigure key={figure.name} device={device} figure={figure} />
      ))}
      <Row label={trans.__("Clock")} value={clock(trans, device.clock_mhz, device.max_clock_mhz)} />
      <Row label={trans.__("Memory clock")} value={clock(trans, device.memory_clock_mhz, null)} />
    </>
  );
}
