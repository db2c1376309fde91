// Puts times in the reader's zone and language.

const formats = {
  full: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }),
  date: new Intl.DateTimeFormat(undefined, { dateStyle: "medium" }),
  time: new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" }),
  seconds: new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }),
  day: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short" }),
};

const MOMENT = /(?<=\b(?:at|about|by|until) )(\d{4}-\d\d-\d\d) (\d\d:\d\d) UTC/g; // as model/words.py writes one

// Rewrites the times in a message. One that is today needs no date.
export const localiseText = (text) =>
  text.replace(MOMENT, (written, date, time) => {
    const moment = new Date(`${date}T${time}Z`);
    if (Number.isNaN(moment.getTime())) return written;
    const isToday = moment.toDateString() === new Date().toDateString();
    return formats.time.format(moment) + (isToday ? "" : ` on ${formats.day.format(moment)}`);
  });

export function localise(root) {
  for (const field of root.querySelectorAll("[name=utc_offset]")) field.value = -60 * new Date().getTimezoneOffset();
  for (const message of root.querySelectorAll(".timed")) {
    for (const part of message.childNodes) part.textContent = localiseText(part.textContent);
  }
  for (const element of root.querySelectorAll("[title*=UTC]")) element.title = localiseText(element.title);
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    time.title = formats.full.format(moment);
    if (time.dataset.style) time.textContent = formats[time.dataset.style].format(moment);
  }
}
