// To prevent XSS, data from the service is inserted only through `textContent` or into the report's sandboxed iframe.
const REFRESH_MS = 1000;
const MAX_ROWS = 200;

const getElement = (id) => document.getElementById(id);
const formatCount = (number) => number.toLocaleString("en");
const formatNumber = (number) => (Number.isFinite(number) ? number.toPrecision(4) : "");
const formatSize = (bytes) => (bytes ? `${formatCount(Math.ceil(bytes / 1024))} KiB` : "");

async function callApi(route, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v2/native/${route}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
  });
  const reply = await response.json();
  if (!reply.ok) throw Object.assign(new Error(reply.error), { status: response.status });
  return reply;
}

function setMessage(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

function setFields(element, fields) {
  for (const [name, value] of Object.entries(fields)) {
    const target = element.querySelector(`[data-field="${name}"]`);
    if (target.textContent !== value) target.textContent = value;
  }
}

// Elements are reused by key across refreshes, so that a click or a text selection is not lost.
function renderList(container, template, items, getKey, render, onClick) {
  const existing = new Map([...container.children].map((element) => [element.dataset.key, element]));
  const elements = items.map((item) => {
    let element = existing.get(getKey(item));
    if (!element) {
      element = getElement(template).content.firstElementChild.cloneNode(true);
      element.dataset.key = getKey(item);
      element.querySelector("button").onclick = ({ target }) => runAction(target, () => onClick(item));
    }
    render(element, item);
    return element;
  });
  const isSame = elements.length === existing.size && elements.every((element, n) => element === container.children[n]);
  if (!isSame) container.replaceChildren(...elements);
}

async function runAction(button, action) {
  button.disabled = true;
  setMessage("error", "");
  await action().catch((error) => setMessage("error", error.message));
  button.disabled = false;
}

function renderJob(element, { call, model_id, title, progress, curve, seconds }) {
  const steps = progress.total > 1 ? `: ${formatCount(progress.done)} of ${formatCount(progress.total)}` : "";
  setFields(element, {
    title: [call, title, model_id].filter(Boolean).join(" · "),
    stage: `${progress.stage}${steps}, after ${Math.round(seconds)} s`,
  });
  Object.assign(element.querySelector("progress"), { max: progress.total || 1, value: progress.done });
  renderCurve(element, curve.filter((point) => Number.isFinite(point.loss)));
}

function renderCurve(element, points) {
  element.querySelector("svg").toggleAttribute("hidden", points.length < 2);
  if (points.length < 2) return;
  // Clip at the 95th percentile, since the first updates' losses would otherwise dominate the vertical scale.
  const losses = points.map((point) => point.loss).sort((a, b) => a - b);
  const [low, high, last] = [losses[0], losses[Math.ceil(0.95 * (losses.length - 1))], points.at(-1)];
  const toY = (loss) => 120 - (100 * (Math.min(loss, high) - low)) / (high - low || 1);
  const line = points.map((point) => `${(400 * point.done) / last.done},${toY(point.loss)}`);
  element.querySelector("polyline").setAttribute("points", line.join(" "));
  setFields(element, {
    highest: formatNumber(high),
    lowest: formatNumber(low),
    latest: `risk ${formatNumber(last.loss)}`,
    updates: `${formatCount(last.done)} updates`,
  });
}

function renderModel(element, model) {
  setFields(element, {
    id: model.model_id,
    study: model.problem ?? model.study ?? "",
    engine: model.engine ?? "",
    version: model.problem ? "" : formatCount(model.version),
    names: model.named_versions.map(({ name, version }) => `${name} (${formatCount(version)})`).join(", "),
    size: formatSize(model.resident_bytes),
  });
  element.querySelector("button").hidden = model.study === undefined;
}

async function openReport({ model_id }) {
  const { report_html } = await callApi(`models/${model_id}/report`, {});
  const link = getElement("report").querySelector("a");
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([report_html], { type: "application/octet-stream" }));
  getElement("report").querySelector("b").textContent = model_id;
  getElement("report").querySelector("iframe").srcdoc = report_html;
  getElement("report").showModal();
}

function renderOverview({ models, jobs }) {
  const query = getElement("filter").value.toLowerCase();
  const matches = models.filter((model) => `${model.model_id} ${model.study ?? ""}`.toLowerCase().includes(query));
  const rows = matches.slice(0, MAX_ROWS);
  const cancelJob = ({ job_id }) => callApi("cancel_job", { job_id });
  renderList(getElement("jobs"), "job", jobs, (job) => job.job_id, renderJob, cancelJob);
  renderList(getElement("models"), "model", rows, (model) => model.model_id, renderModel, openReport);
  getElement("count").textContent = `${formatCount(rows.length)} of ${formatCount(models.length)}`;
  getElement("no-jobs").hidden = jobs.length > 0;
  getElement("no-models").hidden = models.length > 0;
  getElement("listing").hidden = models.length === 0;
}

async function refresh() {
  let needsToken = false;
  try {
    renderOverview(await callApi("overview"));
    setMessage("connection", "");
  } catch (error) {
    needsToken = error.status === 401 || error.status === 403;
    if (!needsToken) setMessage("connection", "The service is not answering, so this page may be out of date.");
    else setMessage("connection", sessionStorage.getItem("token") ? error.message : "");
  }
  getElement("sign-in").hidden = !needsToken;
  document.querySelector("main").hidden = needsToken;
}

getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.token.value.trim());
  event.target.reset();
  refresh();
};
getElement("filter").oninput = refresh;
getElement("report").querySelector("button").onclick = () => getElement("report").close();

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
