const parsesMarkup = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  {
    rules: {
      "array-callback-return": "error",
      eqeqeq: "error",
      "no-dupe-keys": "error",
      "no-empty": "error",
      "no-eval": "error",
      "no-fallthrough": "error",
      "no-new-func": "error",
      "no-restricted-properties": [
        "error",
        ...parsesMarkup.map((property) => ({
          property,
          message: "Clients choose much of what the page shows. Build elements with dom.js.",
        })),
      ],
      "no-shadow": "error",
      "no-unreachable": "error",
      "no-unsafe-optional-chaining": "error",
      "no-unused-vars": "error",
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
