"use strict";
const { classes, columns, rows, audioKeys } = JSON.parse(document.getElementById("review-data").textContent);
const cards = [...document.querySelectorAll(".card")];
const getElement = (id) => document.getElementById(id);
const getInput = (index) => cards[index].querySelector("input");

// Answers. Each is a row of `rows` with the user's `label` and `answeredAt`, and has its own localStorage item.

const STORAGE_PREFIX = "asctool answer ";
const tableAudioKeys = new Set(audioKeys);
const undoStack = []; // The row index and the previous answer of each action.
let answers = new Map(); // By storage key. It includes the answers from other reports of this table's audio.
let hasStorageFailed = false;

const getStorageKey = (row) => STORAGE_PREFIX + JSON.stringify([row.audioKey, row.start_s, row.end_s]);
const getAnswer = (index) => answers.get(getStorageKey(rows[index]));

// Call `operation` with localStorage. After a failure, the answers are kept in memory only.
function accessStorage(operation) {
  try {
    if (!hasStorageFailed) operation(localStorage);
  } catch {
    hasStorageFailed = true;
    getElement("storage-warning").hidden = false;
  }
}

function loadAnswers() {
  accessStorage((storage) => {
    const items = Object.entries(storage).filter(([key]) => key.startsWith(STORAGE_PREFIX));
    const storedAnswers = items.map(([key, json]) => [key, JSON.parse(json)]);
    answers = new Map(storedAnswers.filter(([, answer]) => tableAudioKeys.has(answer.audioKey)));
  });
}

// An undefined `answer` removes the row's answer.
function storeAnswer(index, answer) {
  const key = getStorageKey(rows[index]);
  if (answer) answers.set(key, answer);
  else answers.delete(key);
  accessStorage((storage) => (answer ? storage.setItem(key, JSON.stringify(answer)) : storage.removeItem(key)));
}

// Labels. The rules restate those of `train`, in datasets/labels/class_names.py.

const LIST_SEPARATOR = /[,;|]/;
const normalizeLabel = (label) =>
  label.normalize("NFC").toLowerCase().toUpperCase().replace(/[\s_]+/g, " ").trim();
const listLabels = (someAnswers) => [...classes, ...[...someAnswers].map((answer) => answer.label)];

// Return the first of `labels` that differs from `label` only in case, or in `_` instead of a space.
const findSpelling = (label, labels) => labels.find((other) => normalizeLabel(other) === normalizeLabel(label));

// Return why `train` would reject `label` as a new class, or "".
function describeLabelError(label) {
  if (findSpelling(label, classes)) return "";
  if (!normalizeLabel(label)) return "Type a class.";
  if (LIST_SEPARATOR.test(label)) return "Type one class, without , ; or |. You can use / instead.";
  if (/^([#[{]|c?\()/.test(label)) return "A class cannot start with # or a bracket.";
  const longerClass = classes.find((name) => findSpelling(label, name.split(LIST_SEPARATOR)));
  return longerClass ? `This is part of the class "${longerClass}". Type that class, or another name.` : "";
}

// The CSV file

// Return the answers that fit the file's columns, starting with those of this page's rows. An answer from another
// report is omitted if it overlaps one of those or a more recent one, because `train` rejects conflicting segments.
function selectAnswersToSave() {
  const visibleAnswers = rows.filter((_, index) => getAnswer(index)).map((row) => ({
    ...row,
    label: answers.get(getStorageKey(row)).label,
  }));
  const recentAnswers = [...answers.values()].sort((first, second) => second.answeredAt - first.answeredAt);
  const selected = [];
  for (const answer of [...visibleAnswers, ...recentAnswers]) {
    const isOverlapping = (other) =>
      other.audioKey === answer.audioKey && !(other.end_s <= answer.start_s || answer.end_s <= other.start_s);
    if ("start_s" in answer === columns.includes("start_s") && !selected.some(isOverlapping)) selected.push(answer);
  }
  return selected;
}

// A leading apostrophe prevents spreadsheets from evaluating the cell as a formula. asctool strips it when reading.
function formatCsvCell(value) {
  if (typeof value === "number") return String(value);
  const text = (value ?? "").replace(/^'*[-=+@\t\r]/, "'$&");
  return /[",;|\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function downloadCsv() {
  const savedAnswers = selectAnswersToSave();
  if (!savedAnswers.length) return;
  const labels = [...new Set(listLabels(savedAnswers))];
  const records = savedAnswers.map((answer) => ({
    ...answer,
    label: findSpelling(answer.label, labels),
    review: getReviewState(answer, answer),
  }));
  const lines = [columns, ...records.map((record) => columns.map((name) => record[name]))];
  const text = lines.map((cells) => cells.map(formatCsvCell).join(",") + "\n").join("");
  const localTime = new Date(Date.now() - new Date().getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = `corrections-${localTime.replace(/[-:]/g, "").replace("T", "-")}.csv`;
  link.click();
}

// Rendering

function getReviewState(row, answer) {
  if (!answer) return "";
  return normalizeLabel(answer.label) === normalizeLabel(row.prediction) ? "confirmed" : "changed";
}

function showMessage(index, message, isError = false) {
  cards[index].querySelector("output").textContent = message;
  getInput(index).setCustomValidity(isError ? message : "");
}

// This discards any unconfirmed text in the card's input.
function renderCard(index) {
  const answer = getAnswer(index);
  const state = getReviewState(rows[index], answer);
  cards[index].className = `card ${state}`;
  cards[index].querySelector(".clear").disabled = !answer;
  getInput(index).value = answer?.label ?? rows[index].prediction;
  showMessage(index, state === "changed" ? `changed to ${answer.label}` : state);
}

function renderToolbar() {
  const states = rows.map((row, index) => getReviewState(row, getAnswer(index))).filter(Boolean);
  const changedCount = states.filter((state) => state === "changed").length;
  const otherCount = selectAnswersToSave().length - states.length;
  getElement("progress").textContent =
    `${states.length} of ${rows.length} reviewed, ${changedCount} changed` +
    (otherCount ? `, and ${otherCount} from other reports` : "");
  getElement("save").disabled = !(states.length + otherCount);
  getElement("undo").disabled = !undoStack.length;
  const labels = new Set(listLabels(answers.values()));
  getElement("classes").replaceChildren(...[...labels].map((label) => new Option("", label)));
}

function renderStoredAnswers() {
  loadAnswers();
  cards.forEach((_, index) => renderCard(index));
  renderToolbar();
}

// Actions

const listPlayingAudio = () => [...document.querySelectorAll("audio")].filter((audio) => !audio.paused);

function pauseAudioOutside(element) {
  for (const audio of listPlayingAudio()) if (!element?.contains(audio)) audio.pause();
}

function togglePlayback(index) {
  const audio = cards[index].querySelector("audio");
  if (audio?.paused) audio.play().catch(() => {}); // The promise is rejected if playback is paused before it starts.
  else audio?.pause();
}

// If audio is playing, playback moves to this card.
function focusCard(index) {
  const card = cards[index];
  if (!card) return;
  const isPlayingElsewhere = listPlayingAudio().some((audio) => !card.contains(audio));
  card.focus({ preventScroll: true });
  card.scrollIntoView({ block: "nearest" });
  if (isPlayingElsewhere) togglePlayback(index);
}

// An undefined `label` removes the row's answer.
function recordAction(index, label) {
  const previousAnswer = getAnswer(index);
  if (label !== previousAnswer?.label) {
    undoStack.push({ index, previousAnswer });
    storeAnswer(index, label && { ...rows[index], label, answeredAt: Date.now() });
  }
  renderCard(index);
  renderToolbar();
  cards[index].focus({ preventScroll: true });
}

// Record `text` as the row's label if it is valid. With `shouldAdvance`, move to the next row.
function submitLabel(index, text, shouldAdvance) {
  const label = text.replace(/\s+/g, " ").trim();
  const error = describeLabelError(label);
  if (error) return showMessage(index, error, true);
  const otherAnswers = [...answers.values()].filter((answer) => answer !== getAnswer(index));
  recordAction(index, findSpelling(label, listLabels(otherAnswers)) ?? label);
  if (shouldAdvance && index + 1 < cards.length) focusCard(index + 1);
  else pauseAudioOutside(null);
}

function undoAction() {
  if (!undoStack.length) return;
  const { index, previousAnswer } = undoStack.pop();
  storeAnswer(index, previousAnswer);
  renderCard(index);
  renderToolbar();
  focusCard(index);
}

function resumeReview() {
  if (!rows.some((_, index) => getAnswer(index))) return;
  const unansweredIndex = rows.findIndex((_, index) => !getAnswer(index));
  focusCard(unansweredIndex < 0 ? rows.length - 1 : unansweredIndex);
}

// Events

cards.forEach((card, index) => {
  const input = getInput(index);
  // A pointer answer does not advance: scrolling would move another row under the second click of a double-click.
  const submitClick = (event, label) => submitLabel(index, label, !event.detail);
  input.addEventListener("input", () => showMessage(index, "Not saved yet: Enter confirms, Escape cancels."));
  card.addEventListener("focusin", () => pauseAudioOutside(card));
  card.querySelector(".confirm").addEventListener("click", (event) => submitClick(event, input.value));
  card.querySelector(".clear").addEventListener("click", () => recordAction(index, undefined));
  card.querySelectorAll(".choice").forEach((button, rank) => {
    button.addEventListener("click", (event) => submitClick(event, rows[index].choices[rank]));
  });
  // A focused player consumes key events.
  card.querySelector("audio")?.addEventListener("focus", () => card.focus({ preventScroll: true }));
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const card = event.target.closest(".card");
  const index = cards.indexOf(card);
  const input = card?.querySelector("input");
  const selectChoice = (rank) => rows[index].choices[rank] && submitLabel(index, rows[index].choices[rank], true);
  const focusNext = () => focusCard(index + 1);
  const focusPrevious = () => focusCard(index - 1);
  const inputActions = {
    Enter: () => submitLabel(index, input.value, true),
    Escape: () => (renderCard(index), card.focus()),
  };
  const globalActions = { j: focusNext, k: focusPrevious, u: undoAction, s: downloadCsv };
  const cardActions = {
    ...inputActions,
    ArrowDown: focusNext,
    ArrowUp: focusPrevious,
    " ": () => togglePlayback(index),
    1: () => selectChoice(0),
    2: () => selectChoice(1),
    3: () => selectChoice(2),
    e: () => (input.focus(), input.select()),
  };
  let actions = globalActions;
  if (event.target === input) actions = inputActions;
  else if (event.target === card) actions = { ...globalActions, ...cardActions };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  const action = actions[event.key];
  if (!event.repeat || action === focusNext || action === focusPrevious) action(); // A held key only navigates.
});

document.addEventListener("play", (event) => event.target.paused || pauseAudioOutside(event.target), true);
addEventListener("storage", renderStoredAnswers); // Another tab has changed an answer.
addEventListener("beforeunload", (event) => hasStorageFailed && event.preventDefault());
addEventListener("load", resumeReview);
getElement("save").addEventListener("click", downloadCsv);
getElement("undo").addEventListener("click", undoAction);
history.scrollRestoration = "manual"; // Otherwise the browser may scroll away from the row that `resumeReview` shows.
renderStoredAnswers();
