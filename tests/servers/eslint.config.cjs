const { recommended } = require("@eslint/js").configs;

module.exports = [recommended, { languageOptions: { sourceType: "commonjs", globals: { process: "readonly" } } }];
