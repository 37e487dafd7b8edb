"""A proxy that mends, at the wire, where librdkafka's mock is kinder than a broker in production.

It creates no topic, lists aborted transactions, and can ask for a password and serve damaged records.
"""

import socket
import socketserver
import struct
import threading
from contextlib import suppress

from kafka.protocol.consumer import FetchRequest, FetchResponse
from kafka.protocol.metadata import FindCoordinatorResponse, MetadataResponse
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeResponse
from kafka.record.util import calc_crc32c

_UNKNOWN_TOPIC, _TOPIC_CLOSED, _WRONG_PASSWORD = 3, 29, 58
_READ_COMMITTED = 1
_ABORT = b"\0\0"
# Of a batch: its offset, length, epoch, format, checksum, attributes, last offset and producer.
_HEAD = struct.Struct(">qiibIhi16xq")
_CHECKSUM_AT, _CHECKED_FROM, _RECORDS_AT = 17, 21, 61
_TRANSACTIONAL, _CONTROL = 0x10, 0x20
_MARKER_KIND = slice(_RECORDS_AT + 7, _RECORDS_AT + 9)  # in the key of a control batch's record


class StrictFront(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, broker):
        super().__init__(("127.0.0.1", 0), _Conversation)
        host, port = broker.split(":")
        self.broker = (host, int(port))
        self.port = self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self.topics = set()
        self.closed_topics = set()
        self.password = None
        self.damaged = set()  # the first offsets of batches
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


def _receive(connection):
    size = connection.recv(4, socket.MSG_WAITALL)
    if len(size) < 4:
        raise ConnectionResetError
    return connection.recv(int.from_bytes(size), socket.MSG_WAITALL)


def _send(connection, frame):
    connection.sendall(len(frame).to_bytes(4) + frame)


class _Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.broker) as self.upstream:
            while request := _receive(self.request):
                key, version = struct.unpack_from(">hh", request)
                correlation = request[4:8]
                _send(self.request, correlation + self._answer(key, version, request))

    def _answer(self, key, version, request):
        if key == SaslHandshakeResponse.API_KEY:
            return SaslHandshakeResponse(version=version, error_code=0, mechanisms=["PLAIN"]).encode()
        if key == SaslAuthenticateResponse.API_KEY:
            return self._log_in(SaslAuthenticateRequest.decode(request, version, header=True), version)
        body = self._ask(request)
        if key == MetadataResponse.API_KEY:
            return self._metadata(MetadataResponse.decode(body, version)).encode()
        if key == FindCoordinatorResponse.API_KEY:
            answer = FindCoordinatorResponse.decode(body, version)
            answer.port = self.server.port
            return answer.encode()
        if key == FetchResponse.API_KEY:
            asked = FetchRequest.decode(request, version, header=True)
            return self._fetched(FetchResponse.decode(body, version), asked).encode()
        return body

    def _ask(self, request):
        _send(self.upstream, request)
        return _receive(self.upstream)[4:]

    def _log_in(self, request, version):
        is_right = bytes(request.auth_bytes).endswith(f"\0{self.server.password}".encode())
        return SaslAuthenticateResponse(
            version=version,
            error_code=0 if is_right else _WRONG_PASSWORD,
            error_message=None if is_right else "Authentication failed: Invalid username or password",
            auth_bytes=b"",
            session_lifetime_ms=0,
        ).encode()

    def _metadata(self, answer):
        for broker in answer.brokers:
            broker.port = self.server.port
        for topic in answer.topics:
            if topic.name in self.server.closed_topics:
                topic.error_code, topic.partitions = _TOPIC_CLOSED, []
            elif topic.name not in self.server.topics:
                topic.error_code, topic.partitions = _UNKNOWN_TOPIC, []
        return answer

    def _fetched(self, answer, request):
        """The mock gives one batch of a partition at a time."""
        for topic in answer.responses:
            for partition in filter(lambda each: each.records, topic.partitions):
                batch = partition.records = self._as_served(bytes(partition.records))
                offset, *_, attributes, _, producer = _HEAD.unpack_from(batch)
                if request.isolation_level != _READ_COMMITTED or not attributes & _TRANSACTIONAL:
                    continue
                marker = self._marker_after(batch, request, topic.topic, partition.partition_index)
                if marker is None:  # the transaction is still open
                    partition.records = b""
                elif marker[_MARKER_KIND] == _ABORT:
                    aborted = partition.AbortedTransaction(producer_id=producer, first_offset=offset)
                    partition.aborted_transactions = [aborted]
        return answer

    def _marker_after(self, batch, request, topic, partition):
        """Read on to the batch that ends this one's transaction."""
        own_producer = _HEAD.unpack_from(batch)[-1]
        (request_topic,) = (each for each in request.topics if each.topic == topic)
        (wanted,) = (each for each in request_topic.partitions if each.partition == partition)
        request_topic.partitions = [wanted]
        while batch:
            offset, *_, attributes, last, producer = _HEAD.unpack_from(batch)
            if attributes & _CONTROL and producer == own_producer:
                return batch
            wanted.fetch_offset = offset + last + 1
            answer = FetchResponse.decode(self._ask(request.encode(header=True)), request.API_VERSION)
            batch = bytes(answer.responses[0].partitions[0].records or b"")
        return None

    def _as_served(self, batch):
        """Give a batch a true checksum, which the mock's markers lack, after any damage."""
        if _HEAD.unpack_from(batch)[0] in self.server.damaged:
            batch = batch[:_RECORDS_AT].ljust(len(batch), b"\xff")
        checked = batch[_CHECKED_FROM:]
        return batch[:_CHECKSUM_AT] + calc_crc32c(checked).to_bytes(4) + checked
