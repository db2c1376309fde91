// A real OpenID Connect provider. Its arguments: the folder with node_modules, a file of accounts, and the way back.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const [folder, accounts, back] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));
const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "rota", client_secret: "a secret", redirect_uris: [back] }],
    claims: { email: ["email", "email_verified"], profile: ["groups"] },
    findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id, ...JSON.parse(readFileSync(accounts))[id] }) }),
  });
  server.on("request", provider.callback());
  console.log(issuer);
});
