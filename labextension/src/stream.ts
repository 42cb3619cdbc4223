import type { ServerConnection } from "@jupyterlab/services";

import { openStream } from "./api";
import type { Sample } from "./sample";

const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 30_000;
// A connection that a proxy or a sleeping laptop dropped can look open for many minutes.
const SILENCE_MS = 30_000;

interface Listener {
  received(sample: Sample, isFirst: boolean): void;
  dropped(): void;
}

/** The WebSocket of samples, opened again and again until it is closed. */
export class Stream {
  private socket: WebSocket | null = null;
  private timer = 0;
  private retryMs = FIRST_RETRY_MS;

  constructor(
    private server: ServerConnection.ISettings,
    private listener: Listener,
  ) {
    this.connect();
  }

  close(): void {
    clearTimeout(this.timer);
    if (!this.socket) return;
    this.socket.onmessage = this.socket.onclose = null;
    this.socket.close();
    this.socket = null;
  }

  private connect(): void {
    let isFirst = true;
    this.socket = openStream(this.server);
    this.socket.onclose = () => this.retry();
    this.socket.onmessage = (event: MessageEvent<string>) => {
      this.retryMs = FIRST_RETRY_MS;
      this.after(SILENCE_MS, () => this.retry());
      this.listener.received(JSON.parse(event.data) as Sample, isFirst);
      isFirst = false;
    };
    this.after(SILENCE_MS, () => this.retry());
  }

  private retry(): void {
    this.close();
    // The random part keeps a classroom from coming back all at once after a proxy's restart.
    this.after(this.retryMs * (0.5 + Math.random() / 2), () => this.connect());
    this.retryMs = Math.min(this.retryMs * 2, LAST_RETRY_MS);
    this.listener.dropped();
  }

  private after(ms: number, action: () => void): void {
    clearTimeout(this.timer);
    this.timer = window.setTimeout(action, ms);
  }
}
