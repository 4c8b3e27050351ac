// Calls to the console, and the token that they carry.

const TOKEN_KEY = "halay-token";
// Longer than the console itself waits for a node.
const READ_MILLISECONDS = 150_000;

// "reachable" and "unreachable" after each call, and "refused" when the token is.
export const connection = new EventTarget();

export class ApiError extends Error {
  // The status is 0 if no answer came.
  constructor(status, message, field = null) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

let token = null;
try {
  token = localStorage.getItem(TOKEN_KEY);
} catch {
  // The browser allows no storage, so the token lasts as long as the page.
}

export function hasToken() {
  return Boolean(token);
}

function keepToken(value) {
  token = value;
  try {
    if (value) localStorage.setItem(TOKEN_KEY, value);
    else localStorage.removeItem(TOKEN_KEY);
  } catch {
    // As above.
  }
}

// It is tried first, so that a link with a wrong token cannot replace the right one.
export async function signIn(candidate) {
  if (!/^[\w-]+$/.test(candidate)) throw new ApiError(401, "That is not a token.");
  await send("GET", "frameworks", undefined, candidate);
  keepToken(candidate);
}

export function signOut() {
  keepToken(null);
}

// Signing in or out holds for all tabs.
export function onTokenChange(listener) {
  addEventListener("storage", (event) => {
    if (event.key !== TOKEN_KEY) return;
    token = event.newValue;
    listener();
  });
}

export async function call(method, path, body) {
  const used = token;
  try {
    return await send(method, path, body, used);
  } catch (error) {
    if (error.status === 401 && used && used === token) connection.dispatchEvent(new Event("refused"));
    throw error;
  }
}

export function clusterPath(name) {
  return `clusters/${encodeURIComponent(name)}`;
}

async function send(method, path, body, bearer) {
  let response, answer;
  try {
    response = await fetch(`/api/v1/${path}`, {
      method,
      headers: { Authorization: `Bearer ${bearer}`, ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      credentials: "omit",
      signal: method === "GET" ? AbortSignal.timeout(READ_MILLISECONDS) : undefined,
    });
    answer = response.status === 204 ? null : await response.json();
  } catch {
    connection.dispatchEvent(new Event("unreachable"));
    throw new ApiError(0, "The console did not answer. Check that `halay console` runs, and try again.");
  }
  connection.dispatchEvent(new Event("reachable"));
  if (response.ok) return answer;
  throw new ApiError(response.status, answer?.error?.message ?? response.statusText, answer?.error?.field);
}
