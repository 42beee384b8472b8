"""What workers write to their machine's log."""

import re

from support import begin, tiny, work


def test_each_epoch_of_each_network_is_logged_as_its_record_has_it(tmp_path, capsys):
    sweep = work(begin(tmp_path, tiny(optimizer={}, search={"folds": 2, "metric": "loss"})))
    log = capsys.readouterr().out
    expected = [
        f"trial 0 fold {fold} epoch {number}: train_loss={epoch.train_loss:.4f} val_loss={epoch.val_loss:.4f}"
        for fold, curve in enumerate(sweep.trials()[0].curves)
        for number, epoch in enumerate(curve, 1)
    ]
    assert len(expected) == 4 and re.findall(r"trial .* epoch .* val_loss=\S+", log) == expected
    assert re.search(r"winner\S+ epoch 1: ", log)


def test_the_log_gives_the_score_under_its_name(tmp_path, capsys):
    sweep = work(begin(tmp_path, tiny(optimizer={})))
    scores = re.findall(r"trial 0 epoch \d: .* val_accuracy=(\S+)", capsys.readouterr().out)
    assert scores == [f"{epoch.val_score:.4f}" for epoch in sweep.trials()[0].curves[0]]
