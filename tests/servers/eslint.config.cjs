const { recommended } = require("@eslint/js").configs;
const { browser, node } = require("globals");

module.exports = [
  recommended,
  { files: ["**/*.cjs"], languageOptions: { globals: node } },
  { files: ["framework/worker/ui/*.js"], languageOptions: { globals: browser } },
];
