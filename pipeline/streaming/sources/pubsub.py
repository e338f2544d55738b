"""A Pub/Sub subscription as a broker. Google's client is imported only when one is read."""

import contextlib
import re
from typing import Any

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.streaming.sources.incoming import Broker, BrokerRefusal
from tokenloom.pipeline.streaming.sources.messages import Message

_NAME = re.compile(r"projects/[^/]+/(?P<kind>subscriptions|topics)/[^/]+")
_MOST_MESSAGES = 1000  # Pub/Sub's limit for one pull, whose ack ids then fit one request
# This is long, since messages sent to a pull that has timed out come again only after a deadline.
_PULL_SECONDS = 90.0
_ACK_SECONDS = 10.0
_HOLD_SECONDS = 60  # so long after a kill, the messages that were held come again


def names_subscription(source: str) -> bool:
    if (match := _NAME.fullmatch(source)) and match["kind"] == "topics":
        raise TokenloomError(
            f"{source} is a topic, and messages are read from a subscription.",
            advice=f"Make one with: gcloud pubsub subscriptions create NAME --topic {source}",
        )
    return match is not None


class Subscription(Broker):
    def __init__(self, name: str, credentials: Any = None) -> None:
        try:
            from google.auth.exceptions import GoogleAuthError
            from google.cloud.pubsub_v1 import SubscriberClient
        except ImportError:
            raise TokenloomError(
                f"cannot read {name}: Google's Pub/Sub client is not installed.",
                advice="Install it with: pip install 'tokenloom[gcp]'",
            ) from None
        try:
            # The client heeds PUBSUB_EMULATOR_HOST.
            self._client = SubscriberClient(credentials=credentials)
        except GoogleAuthError:
            raise TokenloomError(
                f"cannot read {name}: there are no Google credentials.",
                advice="Run `gcloud auth application-default login`, or set "
                "GOOGLE_APPLICATION_CREDENTIALS.",
            ) from None
        self._name = name
        self._ack_ids: list[str] = []  # of the last pull

    def check(self) -> None:
        """Refuse a subscription that cannot be read, without taking a message from it.

        The account that asks need not be the one that will read, so a denial is only a warning.
        """
        from google.api_core import exceptions

        try:
            found = self._client.get_subscription(
                subscription=self._name, retry=None, timeout=_ACK_SECONDS
            )
        except (exceptions.NotFound, exceptions.InvalidArgument) as error:
            raise self._explained(error) from None
        except exceptions.GoogleAPICallError as error:
            return warn(f"cannot check that {self._name} exists: {error.message}")
        targets = found.push_config.push_endpoint, found.bigquery_config.table
        if target := next(filter(None, (*targets, found.cloud_storage_config.bucket)), None):
            raise BrokerRefusal(
                f"cannot read {self._name}: it delivers its messages to {target}.",
                advice="Make a pull subscription with: gcloud pubsub subscriptions create NAME "
                f"--topic {found.topic}",
            )

    def pull(self) -> list[Message]:
        from google.api_core.exceptions import DeadlineExceeded

        self._ack_ids = []
        try:
            response = self._client.pull(
                subscription=self._name,
                max_messages=_MOST_MESSAGES,
                retry=None,
                timeout=_PULL_SECONDS,
            )
        except DeadlineExceeded:
            return []
        except Exception as error:
            raise self._explained(error) from None
        # This is the plain protocol buffer, since its wrapper costs microseconds per field.
        received = type(response).pb(response).received_messages
        self._ack_ids = [one.ack_id for one in received]
        messages = (one.message for one in received)
        return [Message(m.message_id, m.data, m.publish_time.ToMilliseconds()) for m in messages]

    def acknowledge(self) -> None:
        from google.api_core.exceptions import GoogleAPIError

        try:
            self._client.acknowledge(
                subscription=self._name, ack_ids=self._ack_ids, retry=None, timeout=_ACK_SECONDS
            )
        except GoogleAPIError as error:
            raise self._explained(error) from None

    def hold(self) -> None:
        self._set_deadline(_HOLD_SECONDS)

    def close(self, hand_back: bool) -> None:
        if hand_back:
            self._set_deadline(0)
        self._client.close()

    def _set_deadline(self, seconds: int) -> None:
        from google.api_core.exceptions import GoogleAPIError

        if self._ack_ids:
            with contextlib.suppress(GoogleAPIError):  # the deadline that they had still holds
                self._client.modify_ack_deadline(
                    subscription=self._name,
                    ack_ids=self._ack_ids,
                    ack_deadline_seconds=seconds,
                    retry=None,
                    timeout=_ACK_SECONDS,
                )

    def _explained(self, error: Exception) -> TokenloomError:
        from google.api_core import exceptions

        if isinstance(error, exceptions.NotFound | exceptions.InvalidArgument):
            advice = "List the names with: gcloud pubsub subscriptions list"
        elif isinstance(error, exceptions.PermissionDenied | exceptions.Unauthenticated):
            advice = "The account needs the role roles/pubsub.subscriber."
        else:
            return TokenloomError(f"cannot reach {self._name}: {getattr(error, 'message', error)}")
        return BrokerRefusal(f"cannot read {self._name}: {error.message}", advice=advice)
