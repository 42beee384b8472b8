"""The boot script, filled in for one launch."""

import shlex
from pathlib import Path

from spotsweep.state import keys
from spotsweep_aws.ec2.ledger import LaunchRequest, fact_key, machine_name


def user_data(folder: str, region: str, request: LaunchRequest, launch: int) -> str:
    values = {
        "AWS_DEFAULT_REGION": region,
        "DEADLINE": int(request.deadline),
        "IMAGE": request.image,
        "FOLDER": folder,
        "LAUNCH": launch,
        "VOLUME_URL": f"{folder}/{fact_key(launch, 'volume')}",
        "LOG_URL": f"{folder}/{keys.log(machine_name(launch))}",
        "GPU": str(request.offer.gpu).lower(),
        "VOLUME_GIB": request.volume_gib,
    }
    shebang, _, script = Path(__file__).with_name("boot.sh").read_text().partition("\n")
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items()]
    return "\n".join([shebang, *exports, script])
