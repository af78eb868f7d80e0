"""Each test fails if Flower changes something that `flower_supernode` relies on.

The tests of the warm node use the rest of it against Flower's own code.
"""

import inspect
from dataclasses import fields
from importlib import import_module
from types import SimpleNamespace

import httpx
import pytest
from flwr.supercore.exit.exit_handler import add_exit_handler
from flwr.supernode import fleet_http_connection, start_client_internal

from strategies.protocol import flower_supernode as flower

stock = import_module("flwr.supernode.cli.flower_supernode")
HONOURED = """help version insecure root_certificates superlink max_retries max_wait_time
node_config auth_supernode_private_key trusted_entities health_server_address host port
ssl_certfile ssl_keyfile ssl_ca_certfile"""
REFUSED = """isolation superexec_auth_secret_file runtime_dependency_install
auth_supernode_public_key clientappio_api_address"""


def test_every_option_of_flowers_is_either_honoured_or_refused():
    options = {action.dest for action in stock._parse_args_run_supernode()._actions}
    assert options == {*HONOURED.split(), *REFUSED.split()}


def test_the_connection_takes_the_options_in_this_order():
    names = list(inspect.signature(start_client_internal._init_connection).parameters)
    assert " ".join(names) == (
        "server_address insecure root_certificates authentication_keys max_retries max_wait_time"
    )
    assert set(names) < {field.name for field in fields(stock.SuperNodeLifespanConfig)}


def test_the_connection_yields_the_calls_of_a_link():
    source = "".join(inspect.getsource(fleet_http_connection.http_request_response).split())
    assert f"yield(node.{','.join(flower.Link._fields)}_message_received,)" in source


def test_a_stock_node_checks_a_bundle_as_a_warm_one_does():
    source = inspect.getsource(start_client_internal._pull_and_store_message)
    assert 'fab.verifications.get("valid_license", "")' in source
    assert "_verify_fab(fab, trusted_entities)" in source


def test_stopping_the_services_runs_flowers_exit_handlers():
    stopped = []
    add_exit_handler(lambda: stopped.append(True))
    flower.stop_services()
    assert stopped == [True]


@pytest.mark.parametrize(("size", "sent"), [(2**18, []), (5 * 2**20, [b"\r\n"])])
def test_a_large_download_keeps_its_connection_from_seeming_idle(size, sent):
    written = []
    stream = SimpleNamespace(write=lambda data, timeout: written.append(data))
    request = httpx.Request("POST", "https://127.0.0.1/v1/fleet/pull-object")
    flower._keep_alive(
        httpx.Response(
            200, content=bytes(size), request=request, extensions={"network_stream": stream}
        )
    )
    assert written == sent
