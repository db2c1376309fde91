"""Keeps people's subscriptions, and queues a message for each event that they subscribe to."""

import time
from dataclasses import dataclass, replace

from rota.model.checks import Check, Health
from rota.model.errors import NotAllowed, Refused, Unavailable
from rota.model.limits import Scope
from rota.model.notifications import Event, Message, Subscription, checked_email, parse_events
from rota.model.people import Person, Principal
from rota.model.runs import Run
from rota.model.words import counted, format_credits
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.notifications.channels import Undelivered, checked_url, is_workflow, masked, require_allowed
from rota.server.features.notifications.outbox import MOST_AN_HOUR, Outbox
from rota.server.features.notifications.policy import about, is_low, news_of
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import more_for
from rota.server.quotas.ledger import Ledger, ended_attempt

_REPORT_LOST_FOR = 7 * 86400
_NO_RELAY = "This server sends no mail. An admin can set `smtp` under [notifications] in config.toml."


@dataclass(frozen=True)
class SubscriptionChange:
    """A change to a subscription, as a person typed it. None leaves a field as it is, and "none" clears it."""

    email: str | None = None
    webhook: str | None = None
    events: str | None = None


class Notifications:
    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        directory: Directory,
        pools: Pools,
        ledger: Ledger,
        audit: Audit,
        outbox: Outbox,
    ) -> None:
        self._directory, self._pools, self._ledger = directory, pools, ledger
        self._audit, self.outbox = audit, outbox
        self._subscriptions: Collection[int, Subscription] = Collection(store, Subscription)
        self._told_low: set[tuple[int, Scope]] = set()
        if outbox.channels.relay or outbox.channels.webhooks:
            live.observe(self._on_change)

    def of(self, principal: Principal, user: str | None = None) -> Subscription:
        """Return a person's subscription. If they gave no email address, it has NAME@domain from the config."""
        require_self(principal, user, "see someone else's notifications")
        person = self._directory.person(user or principal.person.name)
        return replace(self._subscription(person), email=next(iter(self._mailboxes(person)), None))

    async def change(self, principal: Principal, user: str | None, change: SubscriptionChange) -> Subscription:
        require_self(principal, user, "change someone else's notifications")
        if principal.run_id:
            raise NotAllowed("A job cannot change where its owner's notifications go.")
        person = self._directory.person(user or principal.person.name)
        before = subscription = self._subscription(person)
        if change.email is not None:
            subscription = replace(subscription, email=self._email(change.email))
        if change.webhook is not None:
            subscription = replace(subscription, webhook=self._webhook(change.webhook))
        if change.events is not None:
            subscription = replace(subscription, events=parse_events(change.events))
        self._subscriptions.put(subscription)
        for old, new in ((before.email, subscription.email), (before.webhook, subscription.webhook)):
            if old:
                self.outbox.readdress(person.id, old, new)
        detail = {"email": subscription.email, "webhook": subscription.webhook and masked(subscription.webhook)}
        await self._audit.record(principal, "notify set", person.name, detail)
        return self.of(principal, user)

    async def test(self, principal: Principal) -> list[str]:
        """Send the caller a test message now, and return the addresses that it went to."""
        person = principal.person
        if not (addresses := self._addresses(person)):
            raise Refused("You have no address to be told at. Give one with `rota notify set --email` or `--webhook`.")
        if not self.outbox.use_allowance(person.id):
            raise Refused(f"You have had {MOST_AN_HOUR} notifications within an hour, which is the limit.")
        try:
            message = Message("This is a test", f"Notifications reach {person.name}.")
            await self.outbox.send_now(person.id, addresses, message)
        except Undelivered as error:
            raise Unavailable(f"It was not delivered: {error}.") from None
        return [_destination(address) for address in addresses]

    def checks(self, principal: Principal) -> list[Check]:
        """Return what could not be delivered: the caller's own messages, or for an admin everyone's."""
        problems = [
            (person, f"{counted(count, 'message')} waiting, because {error}")
            for person, count, error in self.outbox.failing()
        ] + [
            (lost.person, f"{counted(lost.count, 'message')} lost. The latest was {lost.subject!r}: {lost.why}")
            for lost in self.outbox.lost.values()
            if lost.at > time.time() - _REPORT_LOST_FOR
        ]
        fix = "Check the address with `rota notify`. `rota notify test` tries again, and clears this if it works."
        return [
            Check("Notifications", Health.WARNING, f"{self._directory.people[person].name} has {problem}.", fix)
            for person, problem in problems
            if principal.admin or person == principal.person.id
        ]

    def warn(self, run: Run, event: Event, text: str) -> None:
        """Warn a run's owner that it will soon be stopped, if they subscribe to that event."""
        person = self._directory.people[run.owner]
        if event in self._subscription(person).events:
            self.outbox.post(person.id, self._addresses(person), about(run, "will be stopped", text), urgent=True)

    def alert(self, run: Run, what: str, text: str) -> None:
        """Tell a run's owner of harm to it, unless they have turned every event off.

        The subject is "Run ID (NAME) " and then `what`. The message commits with the caller's other changes.
        """
        person = self._directory.people[run.owner]
        if self._subscription(person).events:
            self.outbox.post(person.id, self._addresses(person), about(run, what, text), urgent=True)

    def ignored_options(self, run: Run) -> list[str]:
        """Return a warning for the submitter if the run asks for mail that cannot reach anyone."""
        if not run.request.mail or self._slurm_mails(run) or self._addresses_for_mail_option(run):
            return []
        why = "Give your address with `rota notify set --email`." if self.outbox.channels.relay else _NO_RELAY
        return [f"--mail-type is ignored: nothing can reach you. {why}"]

    def _on_change(self, before: Run | None, run: Run) -> None:
        if not before:
            return
        person, mail = self._directory.people[run.owner], run.request.mail
        for events, message in news_of(before, run):
            addresses = []
            if not run.task and events.intersection(self._subscription(person).events):
                addresses += self._addresses(person)
            if mail and events.intersection(mail.events) and (mail.each_task or not run.task):
                addresses += [] if self._slurm_mails(run) else self._addresses_for_mail_option(run)
            self.outbox.post(person.id, list(dict.fromkeys(addresses)), message)
        if (attempt := ended_attempt(before, run)) and attempt.rate:
            self._review_credits(person, run.grant.payer)

    def _review_credits(self, person: Person, payer: Scope) -> None:
        """Warn a person if their payer's credits are low. This happens once, until the balance has risen again."""
        balance = self._ledger.balance(payer, time.time())
        if not is_low(balance):
            self._told_low.discard((person.id, payer))
        elif (person.id, payer) not in self._told_low and Event.CREDIT in self._subscription(person).events:
            self._told_low.add((person.id, payer))
            left = format_credits(max((balance.available or 0) + balance.held, 0))
            text = f"{left} are left, and no run starts without them. Ask an admin for {more_for(payer)}."
            message = Message(f"The credits of {payer} are running low", text)
            self.outbox.post(person.id, self._addresses(person), message, urgent=True)

    def _slurm_mails(self, run: Run) -> bool:
        """Return whether a real Slurm gets the run's mail options. Rota then sends none, or each would come twice."""
        pool = run.grant.pool
        return (
            bool(run.request.passed_on)
            and pool in self._pools
            and self._pools[pool].engine.abilities.takes_sbatch_options
        )

    def _subscription(self, person: Person) -> Subscription:
        return self._subscriptions.get(person.id, Subscription(person.id))

    def _addresses(self, person: Person, mailboxes: list[str] | None = None) -> list[str]:
        webhook = self._subscription(person).webhook
        addresses = [*(mailboxes or self._mailboxes(person)), *([webhook] if webhook else [])]
        return addresses if person.active else []

    def _addresses_for_mail_option(self, run: Run) -> list[str]:
        named = run.request.mail.to if run.request.mail else ()
        return self._addresses(self._directory.people[run.owner], self._mail_addresses(*named))

    def _mailboxes(self, person: Person) -> list[str]:
        return self._mail_addresses(self._subscription(person).email or person.name)

    def _mail_addresses(self, *names: str) -> list[str]:
        """Return the email address for each name or address. A name needs the relay's domain."""
        if not (relay := self.outbox.channels.relay):
            return []
        return [name if "@" in name else f"{name}@{relay.domain}" for name in names if "@" in name or relay.domain]

    def _email(self, text: str) -> str | None:
        if text.strip().lower() in ("", "none"):
            return None
        email = checked_email(text)
        if not self.outbox.channels.relay:
            raise Refused(_NO_RELAY)
        return email

    def _webhook(self, text: str) -> str | None:
        if text.strip().lower() in ("", "none"):
            return None
        require_allowed(url := checked_url(text), self.outbox.channels.webhooks)
        return url


def _destination(address: str) -> str:
    """Return where a test message went, in words that claim no more than is known."""
    if "://" not in address:
        return address
    unconfirmed = " (a workflow, which does not say whether it posted the message: look in the chat)"
    return masked(address) + (unconfirmed if is_workflow(address) else "")
