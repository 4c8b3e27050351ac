// Numbers and times as people read them.

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function size(bytes) {
  const power = [4, 3].find((each) => bytes >= 1024 ** each) ?? 2;
  return `${Number((bytes / 1024 ** power).toFixed(2))} ${"  MGT"[power]}iB`;
}

export function duration(seconds) {
  const whole = Math.floor(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function age(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

const RATE = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function rate(number) {
  return RATE.format(number);
}

export function providerTitle(name) {
  return { local: "This machine", kubernetes: "Kubernetes" }[name] ?? name;
}
