import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const PREFIX = "gpu-spawner/api";

async function request(
  server: ServerConnection.ISettings,
  method: string,
  route: string,
  body?: string,
): Promise<Response> {
  const url = `${URLExt.join(server.baseUrl, PREFIX)}/${route}`;
  const response = await ServerConnection.makeRequest(url, { method, body }, server);
  if (!response.ok) throw await ServerConnection.ResponseError.create(response);
  return response;
}

export async function get<T>(server: ServerConnection.ISettings, route: string): Promise<T> {
  const response = await request(server, "GET", route);
  return (await response.json()) as T;
}

export async function post(server: ServerConnection.ISettings, route: string): Promise<void> {
  await request(server, "POST", route);
}

export async function exchange<T>(
  server: ServerConnection.ISettings,
  route: string,
  body: object,
): Promise<T> {
  const response = await request(server, "POST", route, JSON.stringify(body));
  return (await response.json()) as T;
}

export async function remove(server: ServerConnection.ISettings, route: string): Promise<void> {
  await request(server, "DELETE", route);
}

/** The address of one of the hub's pages. */
export function hubPage(route: string): string {
  return PageConfig.getOption("hubHost") + URLExt.join(PageConfig.getOption("hubPrefix"), route);
}

export function openStream(server: ServerConnection.ISettings, route: string): WebSocket {
  const query = server.appendToken && server.token ? `?token=${encodeURIComponent(server.token)}` : "";
  return new server.WebSocket(URLExt.join(server.wsUrl, PREFIX, route) + query);
}

export function hasStatus(error: unknown, status: number): boolean {
  return error instanceof ServerConnection.ResponseError && error.response.status === status;
}
