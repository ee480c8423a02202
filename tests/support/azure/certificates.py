import functools
import os
import ssl

import trustme


@functools.cache
def _authority():
    return trustme.CA()


@functools.cache
def authority_file():
    path = os.path.join(os.environ["AIRFLOW_HOME"], "azure-ca.pem")
    _authority().cert_pem.write_to_path(path)
    return path


def server_context():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    _authority().issue_cert("127.0.0.1").configure_cert(context)
    return context
