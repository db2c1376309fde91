// A real OpenID Connect provider. Its arguments: the folder with node_modules, a file of accounts, and the way back.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

const [folder, accounts, back] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));
const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "rota", client_secret: "a secret", redirect_uris: [back] }],
    claims: { email: ["email", "email_verified"], profile: ["groups", "hasgroups"] },
    discovery: { msgraph_host: new URL(issuer).host },
    findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id, ...JSON.parse(readFileSync(accounts))[id] }) }),
  });
  // A stand-in for the one call of Microsoft Graph. An account's `graph` is its groups, or a status to fail with.
  async function checkMemberGroups(request, response) {
    const token = await provider.AccessToken.find(request.headers.authorization.replace("Bearer ", ""));
    const { graph } = JSON.parse(readFileSync(accounts))[token.accountId];
    const { groupIds } = await json(request);
    if (!Array.isArray(graph)) response.writeHead(graph).end();
    else if (groupIds.length > 20) response.writeHead(400).end();
    else response.end(JSON.stringify({ value: groupIds.filter((id) => graph.includes(id)) }));
  }
  const rest = provider.callback();
  server.on("request", (request, response) =>
    (request.url === "/v1.0/me/checkMemberGroups" ? checkMemberGroups : rest)(request, response),
  );
  console.log(issuer);
});
