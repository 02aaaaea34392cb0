"""The methods of ``Tensor`` other than its operators, as one base class for each job."""
