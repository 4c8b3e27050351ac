from halay.spark._refusals import refuse_import

refuse_import(__name__)
