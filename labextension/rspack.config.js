// Rspack strips the types by itself, so an install fetches neither TypeScript nor JupyterLab's packages.
// `scripts/panel lint` checks the types.
module.exports = {
  resolve: { extensions: [".ts", ".tsx", "..."] },
  module: {
    rules: [
      {
        test: /\.tsx?$/,
        loader: "builtin:swc-loader",
        options: { detectSyntax: "auto", jsc: { target: "es2022" } },
      },
    ],
  },
};
