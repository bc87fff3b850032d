// Settings are text as a visitor would type it, since only the server reads numbers. A vector has two entries.
const canonical = {
  rule: ["momentum"], lr: ["1/4"], momentum: ["4/5"], steps: ["24"],
  start: ["2", "1"], velocity: ["0", "0"], curvature: ["1", "4"], center: ["0", "0"],
};

/** Each opens at the step that its lesson is about. */
export const PRESETS = [
  {
    name: "Canonical", step: 2, settings: canonical,
    lesson: "Step 1 lands on y = 0, where the slope in y is zero. Step 2 moves in y all the same, on stored velocity alone, and the loss goes up.",
  },
  {
    name: "No memory", step: 2, settings: { ...canonical, momentum: ["0"] },
    lesson: "With β = 0 nothing is carried over, and the rule is plain gradient descent. Step 1 is the canonical one, but step 2 stays on the valley floor.",
  },
  {
    name: "Zero gradient, stored velocity", step: 1, settings: { ...canonical, start: ["0", "0"], velocity: ["1", "-2"] },
    lesson: "The run begins at the minimum, where the gradient is zero, and leaves it. The velocity is as much a part of the state as the position.",
  },
  {
    name: "Heavy ball vs Nesterov", step: 2,
    settings: { ...canonical, rule: ["heavy-ball", "nesterov"], lr: ["1/2"], momentum: ["1/2"], steps: ["12"], start: ["4", "2"], curvature: ["1", "2"] },
    lesson: "Both carry the same velocity into step 2. Heavy ball takes the gradient where it stands. Nesterov takes it where the carry will land, sees the overshoot coming, and corrects it.",
  },
  {
    name: "Four steps by hand", step: 4,
    settings: { ...canonical, rule: ["heavy-ball", "nesterov"], lr: ["1/2"], momentum: ["1/2"], steps: ["4"], start: ["4", "0"], curvature: ["1", "1"] },
    lesson: "One dimension: the loss is x²/2, from x = 4. Heavy ball’s losses are 8, 2, 0, 1/2 and 1/2: it reaches the minimum and is carried past it. Nesterov’s are 8, 2, 1/8, 1/128 and 49/2048.",
  },
  {
    name: "Narrow valley", step: 6,
    settings: { ...canonical, rule: ["momentum", "descent"], lr: ["0.18"], momentum: ["0.6"], steps: ["40"], start: ["-5", "1"], curvature: ["0.25", "10"] },
    lesson: "The steep walls cap the learning rate, so plain descent crawls along the floor. Momentum adds up the small, steady slope and gets there far sooner.",
  },
  {
    name: "Too fast", step: 10, settings: { ...canonical, lr: ["0.92"], steps: ["12"], start: ["4", "0.1"] },
    lesson: "Past η = 2(1 + β)/4 = 0.9, each swing across the valley is wider than the last. Lower η a little and watch the verdict change.",
  },
];

export const RULES = {
  momentum: { title: "Momentum", color: "accent", accumulates: true, recurrence: "v ← βv + g;  θ ← θ − ηv" },
  "heavy-ball": { title: "Heavy ball", color: "cyan", dash: [6, 4], recurrence: "v ← βv − ηg;  θ ← θ + v" },
  nesterov: { title: "Nesterov", color: "magenta", recurrence: "v ← βv − ηg(θ + βv);  θ ← θ + v" },
  descent: { title: "Plain descent", color: "slate", dash: [2, 3], accumulates: true, recurrence: "momentum with β = 0" },
};

/** A rule that accumulates gradients moves against its velocity, and the others along theirs. */
export const carryFormula = (rule) => (RULES[rule].accumulates ? "−ηβv" : "βv");

export const toQuery = (settings) =>
  new URLSearchParams(Object.keys(canonical).flatMap((name) => settings[name].map((value) => [name, value])));

/** Reads settings from an address. What it leaves out is canonical. */
export const fromQuery = (query) =>
  Object.fromEntries(Object.entries(canonical).map(([name, values]) => [name, query.has(name) ? query.getAll(name) : values]));
