"""What a reader sees when a notebook stops, in a real kernel that an editor talks to."""

import pytest
from jupyter_client.manager import run_kernel


@pytest.fixture(scope="module")
def run_cell():
    def run(code):
        """The reply's status, and the cell's outputs by their kind."""
        request = client.session.msg(
            "execute_request", {"code": code, "silent": False, "stop_on_error": False}
        )
        request["metadata"]["cellId"] = "a cell"
        client.shell_channel.send(request)
        status, outputs = client.get_shell_msg(timeout=120)["content"]["status"], {}
        while True:
            message = client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") == request["msg_id"]:
                if message["content"].get("execution_state") == "idle":
                    return status, outputs
                outputs[message["msg_type"]] = message["content"]

    with run_kernel() as client:
        run("from coregate.experiments import notebook; notebook.ShortErrors()")
        yield run


def test_a_dry_run_ends_the_notebook_with_no_error_shown_and_scrolls_to_its_plan(run_cell):
    status, outputs = run_cell("notebook.stop('That was all.')")
    assert status == "error"  # which is what keeps the cells below from running
    assert "error" not in outputs
    assert "scrollIntoView" in outputs["display_data"]["data"]["application/javascript"]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("from coregate import Table; Table('missing.csv')", "no file 'missing.csv'"),
        ("raise KeyboardInterrupt", "run the cell again"),
    ],
)
def test_a_refusal_or_an_interrupt_takes_two_lines(run_cell, code, said):
    _, outputs = run_cell(code)
    *before, last = outputs["error"]["traceback"]
    assert said in last and len(before) <= 1


def test_the_user_s_own_error_keeps_its_source_line(run_cell):
    _, outputs = run_cell("my_own_name = int('x')")
    assert "my_own_name" in "".join(outputs["error"]["traceback"])


@pytest.mark.parametrize(
    "loading",
    [
        "import coregate; coregate.PromptClassifier('a/b', '{soft}{x}{answer}', {0:'a', 1:'b'})",
        "import transformers; transformers.AutoTokenizer.from_pretrained('a/b')",
    ],
)
def test_without_a_network_the_live_cell_says_that_the_result_is_complete(run_cell, loading):
    run_cell("import huggingface_hub; huggingface_hub.constants.HF_HUB_OFFLINE = True")
    for has_result in (False, True):
        run_cell(f"notebook.ShortErrors().has_result = {has_result}")
        _, outputs = run_cell(loading)
        assert ("The result above is complete" in outputs["error"]["evalue"]) == has_result


def test_figures_reach_the_notebook_under_a_backend_for_files(run_cell):
    run_cell("import matplotlib.pyplot as plt; plt.switch_backend('Agg'); notebook.show_figures()")
    _, outputs = run_cell("plt.plot([1]); plt.show()")
    assert "image/png" in outputs["display_data"]["data"]
