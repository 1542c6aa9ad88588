"""Drives a pipeline through its life with two unmodified Kafka Connect clients."""

import json
import sys
import time

from kafka_connect import KafkaConnect
from kafka_connect_api.kafka_connect_api import Api, Cluster, Connector

url, token, config = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def states(status):
    return [status["connector"]["state"], *(task["state"] for task in status["tasks"])]


def with_kafka_connect_py():
    client = KafkaConnect(url=url, auth=f"anyone:{token}")

    def wait_for(*expected):
        wait_until(lambda: states(client.get_connector_status("one")) == list(expected))

    assert client.get_cluster_info()["version"]
    plugin = next(each["class"] for each in client.list_connector_plugins() if each["class"].endswith("KinesisSource"))
    assert client.validate_connector_config(plugin, {**config, "name": "one"})["error_count"] == 0
    assert client.validate_connector_config(plugin, {**config, "name": "one", "tasks.max": "x"})["error_count"] == 1
    assert client.create_connector({"name": "one", "config": config})["name"] == "one"
    wait_for("RUNNING", "RUNNING")
    wait_until(lambda: client.list_connector_topics("one")["one"]["topics"] == [config["topic"]])
    client.reset_connector_topics("one")
    assert client.list_connector_topics("one")["one"]["topics"] == []
    client.update_connector("one", {**client.get_connector_config("one"), "tasks.max": "2"})
    wait_for("RUNNING", "RUNNING", "RUNNING")
    assert len(client.list_connector_tasks("one")) == len(client.get_connector("one")["tasks"]) == 2
    client.pause_connector("one")
    wait_for("PAUSED", "PAUSED", "PAUSED")
    assert list(client.list_connectors(expand="status", state="paused")) == ["one"]
    client.stop_connector("one")
    wait_for("STOPPED")
    client.resume_connector("one")
    wait_for("RUNNING", "RUNNING", "RUNNING")
    client.restart_connector("one", include_tasks=True)
    client.restart_connector_task("one", 1)
    wait_until(lambda: client.get_connector_task_status("one", 1)["state"] == "RUNNING")
    client.delete_connector("one")
    assert client.list_connectors() == []


def with_kafka_connect_api():
    cluster = Cluster(Api(url=url, username="anyone", password=token))
    connector = Connector(cluster, "one")
    assert cluster.kafka_cluster
    connector.config = config
    assert connector.exists() and connector.connector_class == config["connector.class"]
    wait_until(lambda: states(connector.status) == ["RUNNING", "RUNNING"])
    connector.pause()
    wait_until(lambda: connector.state == connector.tasks[0].state == "PAUSED")
    connector.cycle_connector()
    connector.restart()
    wait_until(lambda: connector.tasks[0].is_running())
    cluster.root_logger = "WARN"
    assert cluster.root_logger["level"] == "WARN"
    connector.delete()
    assert cluster.connectors == {}


with_kafka_connect_py()
with_kafka_connect_api()
