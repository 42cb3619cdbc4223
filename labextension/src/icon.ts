import { LabIcon } from "@jupyterlab/ui-components";

/** A graphics card. The class `jp-icon3` makes it follow the theme. */
export const gpuIcon = new LabIcon({
  name: "gpu-spawner:gpu",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" d="M1 3h3v2h17a2 2 0 0 1 2 2v8a2
      2 0 0 1-2 2H4v4H2V5H1zM7 18h10v2H7zM9 8a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM17.5 8a3 3 0 1 0 0 6 3 3 0 0 0 0-6z"/>
  </svg>`,
});
