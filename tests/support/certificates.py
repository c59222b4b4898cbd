import trustme


def write_certificates(folder, hosts=("127.0.0.1",)):
    """ca.pem, and with their keys server.pem, client.pem, and stranger.pem from another authority."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, signer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        signer.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    return folder
